"""Reads the items of a /v1/responses body as the messages, parts and calls of a chat, where all engines agree."""

import json
from collections.abc import Iterator
from typing import Any

from ..net.fields import objects, optional, required
from .chat import Message
from .unrenderable import not_renderable

Item = dict[str, Any]

CALLS = ("function_call", "custom_tool_call")
RESULTS = ("function_call_output", "custom_tool_call_output")
_STORED_ON_THE_ENGINE = ("previous_response_id", "conversation", "prompt")


def instructions(body: dict[str, Any]) -> list[Message]:
    text = optional(body, "instructions", str)
    return [{"role": "system", "content": text}] if text else []


def input_items(body: dict[str, Any]) -> Iterator[tuple[str, Item]]:
    for key in _STORED_ON_THE_ENGINE:
        if body.get(key) is not None:
            raise not_renderable(f"`{key}` names text that only the engine has.", key)
    if isinstance(body.get("input"), str):
        return iter([("input", {"role": "user", "content": body["input"]})])
    required(body, "input", list)
    return objects(body, "input")


def reasoning_effort(body: dict[str, Any]) -> str | None:
    return optional(optional(body, "reasoning", dict) or {}, "effort", str, "reasoning")


def item_texts(item: Item, key: str, where: str = "") -> list[str]:
    if isinstance(item.get(key), str):
        return [item[key]]
    return [required(part, "text", str, place) for place, part in objects(item, key, where) if "text" in part]


def item_content(item: Item, key: str, where: str) -> str | list[dict[str, Any]]:
    """A string, or parts under the names that a chat has for them."""
    text = item.get(key)
    if isinstance(text, str):
        return text
    return [_chat_part(part, place) for place, part in objects(item, key, where)]


def custom_parameters(description: str) -> dict[str, Any]:
    """Engines show a custom tool as a function of one string. Each has its own `description` of that string."""
    properties = {"input": {"type": "string", "description": description}}
    return {"type": "object", "properties": properties, "required": ["input"], "additionalProperties": False}


def tool_call(item: Item, where: str, name_prefix: str = "") -> dict[str, Any]:
    if item["type"] == "custom_tool_call":
        arguments = json.dumps({"input": optional(item, "input", str, where) or ""})
    else:
        arguments = optional(item, "arguments", str, where) or "{}"
    function = {"name": name_prefix + required(item, "name", str, where), "arguments": arguments}
    return {"id": required(item, "call_id", str, where), "function": function, "type": "function"}


def _chat_part(part: dict[str, Any], where: str) -> dict[str, Any]:
    if part.get("type") in ("text", "input_text", "output_text"):
        return {"type": "text", "text": required(part, "text", str, where)}
    if part.get("type") == "input_image" and isinstance(part.get("image_url"), str):
        return {"type": "image_url", "image_url": {"url": part["image_url"], "detail": part.get("detail") or "auto"}}
    return part
