"""Turns a /v1/messages body into the chat body that vLLM, or SGLang, makes of it before rendering."""

import json
from collections.abc import Iterator
from typing import Any

from ..protocol.fields import expect, objects, optional, required
from .messages import BILLING_HEADER, Message
from .template import ChatTemplate
from .unrenderable import not_renderable

Block = dict[str, Any]


def vllm_chat_of_messages(body: dict[str, Any], template: ChatTemplate, least_effort: str) -> dict[str, Any]:
    """`least_effort` is the reasoning effort that stands for no thinking."""
    system = body.get("system")
    opening = [system] if isinstance(system, str) else _unbilled(_texts(body, "system"))
    messages: list[Message] = []
    for where, sent in objects(body, "messages"):
        role = required(sent, "role", str, where)
        if role != "system":
            messages += _vllm_turn(role, sent, where)
        elif text := "".join(_unbilled(_texts(sent, "content", where))):
            if template.accepts_late_system:
                messages.append({"role": "system", "content": text})
            else:
                opening.append(text)
    if any(opening):
        messages.insert(0, {"role": "system", "content": "".join(opening)})
    chat = {"messages": messages, "chat_template_kwargs": body.get("chat_template_kwargs")}
    if body.get("tools") is not None:
        chat["tools"] = [_tool(tool, where, strict=None) for where, tool in objects(body, "tools")]
    if (optional(body, "thinking", dict) or {}).get("type") == "disabled":
        return chat | {"reasoning_effort": least_effort}
    return chat | {"reasoning_effort": (optional(body, "output_config", dict) or {}).get("effort")}


def sglang_chat_of_messages(body: dict[str, Any], template: ChatTemplate) -> dict[str, Any]:
    """Takes the engine to have a reasoning parser, without which it refuses to think."""
    system = body.get("system")
    opening = [] if isinstance(system, str) and not system.strip() else list(filter(None, _texts(body, "system")))
    messages: list[Message] = []
    turns = list(objects(body, "messages"))
    last_question = max((index for index, (_, sent) in enumerate(turns) if sent.get("role") == "user"), default=0)
    for index, (where, sent) in enumerate(turns):
        role = required(sent, "role", str, where)
        if sent.get("clear_at") == "next_user_message" and index < last_question:
            continue
        if role != "system" or template.shows_late_system:
            messages += _sglang_turn(role, sent, where, template)
        elif text := "\n".join(filter(None, map(str.strip, _texts(sent, "content", where)))):
            if messages:
                _attach(messages, f"<system>{text}</system>")
            else:
                opening.append(text)
    if opening:
        messages.insert(0, {"role": "system", "content": "\n".join(opening)})
    kwargs: dict[str, Any] = {}
    if (thinking := optional(body, "thinking", dict)) is not None:
        kwargs["thinking"] = kwargs["enable_thinking"] = thinking.get("type") != "disabled"
    effort = (optional(body, "output_config", dict) or {}).get("effort")
    kwargs["reasoning_effort"] = "max" if effort == "xhigh" else effort
    choice = optional(body, "tool_choice", dict) or {}
    return {
        "messages": messages,
        "chat_template_kwargs": kwargs,
        "tools": [_tool(tool, where, strict=False) for where, tool in objects(body, "tools")],
        "tool_choice": {"function": choice} if choice.get("type") == "tool" else choice.get("type"),
    }


def _vllm_turn(role: str, sent: dict[str, Any], where: str) -> Iterator[Message]:
    """Tool results come before the rest of their message, and their images in a user's message of their own."""
    parts, calls, thoughts = [], [], []
    if isinstance(sent.get("content"), str):
        yield {"role": role, "content": sent["content"]}
        return
    for place, block in objects(sent, "content", where):
        match block.get("type"):
            case "tool_use":
                calls.append(_call(block, place))
            case "thinking":
                thoughts.append(required(block, "thinking", str, place))
            case "tool_result" if role == "user":
                result = _result(block, place)
                text = "\n".join(part["text"] for part in result if "text" in part)
                yield {"role": "tool", "tool_call_id": block.get("tool_use_id") or "", "content": text}
                if images := [part for part in result if "text" not in part]:
                    yield {"role": "user", "content": images}
            case "redacted_thinking":
                pass
            case _:
                parts.append(_part(block, place))
    parts = [part for part in parts if part.get("text") != ""]
    if parts or role != "user":
        reasoning = "".join(thoughts) if thoughts else None
        yield {"role": role, "content": parts or None, "tool_calls": calls, "reasoning": reasoning}


def _sglang_turn(role: str, sent: dict[str, Any], where: str, template: ChatTemplate) -> Iterator[Message]:
    """Tool results stay in their place, and split their message."""
    parts: list[Block] = []
    calls, thoughts = [], []
    if isinstance(sent.get("content"), str):
        yield {"role": role, "content": sent["content"]}
        return
    for place, block in objects(sent, "content", where):
        match block.get("type"):
            case "tool_use":
                calls.append(_call(block, place))
            case "thinking":
                thoughts.append(required(block, "thinking", str, place))
            case "tool_result" if role == "user":
                if parts:
                    yield {"role": role, "content": _plain(parts)}
                    parts = []
                result = [part for part in _result(block, place) if part.get("text") != ""]
                yield {"role": "tool", "tool_call_id": block.get("tool_use_id") or "", "content": _plain(result)}
            case _:
                parts.append(_part(block, place))
    reasoning = "\n".join(filter(None, thoughts)) or None
    if reasoning and not template.reads_reasoning:
        raise not_renderable("How earlier thinking enters this template depends on the engine's parser.", where)
    if parts or role != "user":
        yield {"role": role, "content": _plain(parts), "tool_calls": calls or None, "reasoning_content": reasoning}


def _attach(messages: list[Message], note: str) -> None:
    last = messages[-1]
    if last["role"] not in ("user", "tool"):
        messages.append({"role": "user", "content": note})
    elif isinstance(last["content"], list):
        last["content"].append({"type": "text", "text": note})
    else:
        last["content"] = "\n\n".join(filter(None, [last["content"], note]))


def _plain(parts: list[Block]) -> object:
    """A single text as a string."""
    return parts[0].get("text", parts) if len(parts) == 1 else parts or ""


def _texts(parent: dict[str, Any], key: str, where: str = "") -> list[str]:
    if isinstance(parent.get(key), str):
        return [parent[key]]
    return [_part(block, place).get("text", "") for place, block in objects(parent, key, where)]


def _unbilled(texts: list[str]) -> list[str]:
    return [text for text in texts if not text.startswith(BILLING_HEADER)]


def _part(block: Block, where: str) -> Block:
    kind = required(block, "type", str, where)
    if kind == "text":
        return {"type": "text", "text": required(block, "text", str, where)}
    if kind == "image":
        return {"type": "image_url", "image_url": required(block, "source", dict, where)}
    raise not_renderable(f"`{where}` is of a kind that cannot be rendered here.", where)


def _result(block: Block, where: str) -> list[Block]:
    if isinstance(block.get("content"), str):
        return [{"type": "text", "text": block["content"]}]
    return [_part(item, place) for place, item in objects(block, "content", where)]


def _call(block: Block, where: str) -> dict[str, Any]:
    arguments = json.dumps(optional(block, "input", dict, where) or {})
    function = {"name": required(block, "name", str, where), "arguments": arguments}
    return {"id": required(block, "id", str, where), "function": function, "type": "function"}


def _tool(tool: dict[str, Any], where: str, *, strict: bool | None) -> dict[str, Any]:
    """`strict` is the engine's default for it."""
    if tool.get("input_schema") is None or tool.get("defer_loading"):
        raise not_renderable(f"`{where}` is a built-in or deferred tool, which only the engine can render.", where)
    schema = expect(tool["input_schema"], dict, f"{where}.input_schema")
    function: dict[str, Any] = {"name": required(tool, "name", str, where)}
    if (description := optional(tool, "description", str, where)) is not None:
        function["description"] = description
    function["parameters"] = schema if "type" in schema else schema | {"type": "object"}
    function["strict"] = tool.get("strict", strict)
    function["defer_loading"] = tool.get("defer_loading")
    return {"type": "function", "function": function}
