"""Reads the blocks of a /v1/messages body as the parts, calls and functions of a chat, where all engines agree."""

import json
from typing import Any

from ..net.fields import objects, optional, required
from .unrenderable import unknown_kind

Block = dict[str, Any]


def block_texts(parent: dict[str, Any], key: str, where: str = "") -> list[str]:
    """The texts in a member that is a string or a list of blocks."""
    if isinstance(parent.get(key), str):
        return [parent[key]]
    blocks = objects(parent, key, where)
    return [required(block, "text", str, place) for place, block in blocks if block.get("type") == "text"]


def content_part(block: Block, where: str) -> Block:
    match required(block, "type", str, where):
        case "text":
            return {"type": "text", "text": required(block, "text", str, where)}
        case "image":
            return {"type": "image_url", "image_url": {"url": _url(required(block, "source", dict, where))}}
        case "tool_reference":
            name = required(block, "tool_name" if block.get("tool_name") else "name", str, where)
            return {"type": "tool_reference", "name": name}
    raise unknown_kind(where)


def result_parts(block: Block, where: str) -> list[Block]:
    if isinstance(block.get("content"), str):
        return [{"type": "text", "text": block["content"]}]
    return [content_part(item, place) for place, item in objects(block, "content", where)]


def tool_call(block: Block, where: str) -> dict[str, Any]:
    arguments = json.dumps(optional(block, "input", dict, where) or {})
    function = {"name": required(block, "name", str, where), "arguments": arguments}
    return {"id": required(block, "id", str, where), "function": function, "type": "function"}


def tool_function(tool: dict[str, Any], where: str) -> dict[str, Any]:
    """A tool's name, description and parameters."""
    if tool.get("input_schema") is None:  # one of Anthropic's built-in tools
        raise unknown_kind(where)
    schema = required(tool, "input_schema", dict, where)
    function: dict[str, Any] = {"name": required(tool, "name", str, where)}
    if (description := optional(tool, "description", str, where)) is not None:
        function["description"] = description
    return function | {"parameters": schema if "type" in schema else schema | {"type": "object"}}


def _url(source: dict[str, Any]) -> str:
    if source.get("type") == "url":
        return str(source.get("url"))
    return f"data:{source.get('media_type', 'image/png')};base64,{source.get('data')}"
