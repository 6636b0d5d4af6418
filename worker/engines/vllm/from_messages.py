"""Turns a /v1/messages body into the chat body that vLLM makes of it."""

from collections.abc import Iterator
from typing import Any

from ...net.fields import objects, optional, required
from ...protocol.errors import RequestError
from ...rendering.anthropic_blocks import Block, block_texts, content_part, result_parts, tool_call, tool_function
from ...rendering.chat import Message, without_nulls
from ...rendering.messages import BILLING_HEADER

_NO_THINKING = ("disabled", "between_tools")
_TOOL_CHANGES = ("tool_addition", "tool_removal")


def chat_of_messages(body: dict[str, Any], *, keeps_late_system: bool, least_effort: str) -> dict[str, Any]:
    """`least_effort` is the reasoning effort that stands for no thinking."""
    system = body.get("system")
    system_texts = [system] if isinstance(system, str) else _without_billing_header(block_texts(body, "system"))
    messages: list[Message] = []
    for where, sent in objects(body, "messages"):
        role = required(sent, "role", str, where)
        if role != "system":
            messages += _turn(role, sent, where)
        elif text := "".join(_without_billing_header(block_texts(sent, "content", where))):
            if keeps_late_system:
                messages.append({"role": "system", "content": text})
            else:
                system_texts.append(text)
    if any(system_texts):
        messages.insert(0, {"role": "system", "content": "".join(system_texts)})
    effort = (optional(body, "output_config", dict) or {}).get("effort")
    if (optional(body, "thinking", dict) or {}).get("type") in _NO_THINKING:
        effort = least_effort
    return {
        "messages": messages,
        "tools": _tools(body),
        "chat_template_kwargs": body.get("chat_template_kwargs"),
        "reasoning_effort": effort,
    }


def _turn(role: str, sent: dict[str, Any], where: str) -> Iterator[Message]:
    """Tool results come before the rest of their message."""
    parts = []
    calls = []
    thoughts = []
    if isinstance(sent.get("content"), str):
        yield {"role": role, "content": sent["content"]}
        return
    for place, block in objects(sent, "content", where):
        match block.get("type"):
            case "tool_use":
                calls.append(tool_call(block, place))
            case "thinking":
                thoughts.append(required(block, "thinking", str, place))
            case "tool_result" if role == "user":
                yield from _result(block, place)
            case "redacted_thinking" | "tool_reference":
                pass
            case _:
                parts.append(content_part(block, place))
    parts = [part for part in parts if part.get("text") != ""]
    if parts or role != "user":
        reasoning = "".join(thoughts) if thoughts else None
        yield {"role": role, "content": parts or None, "tool_calls": calls or None, "reasoning": reasoning}


def _result(block: Block, where: str) -> Iterator[Message]:
    """Tool references stand before the text, and images follow in a user's message of their own."""
    parts = result_parts(block, where)
    text = "\n".join(part["text"] for part in parts if part["type"] == "text")
    references = [part for part in parts if part["type"] == "tool_reference"]
    if references and text:
        references.append({"type": "text", "text": text})
    yield {"role": "tool", "tool_call_id": block.get("tool_use_id") or "", "content": references or text}
    if images := [part for part in parts if part["type"] == "image_url"]:
        yield {"role": "user", "content": images}


def _without_billing_header(texts: list[str]) -> list[str]:
    return [text for text in texts if not text.startswith(BILLING_HEADER)]


def _tools(body: dict[str, Any]) -> list[dict[str, Any]] | None:
    """The request's tools, as its system messages have added to them and removed from them."""
    functions = [_function(tool, where) for where, tool in objects(body, "tools")]
    if changes := list(_tool_changes(body)):
        functions = _changed(functions, changes)
    elif body.get("tools") is None:
        return None
    return [{"type": "function", "function": without_nulls(function)} for function in functions]


def _function(tool: dict[str, Any], where: str) -> dict[str, Any]:
    return tool_function(tool, where) | {"strict": tool.get("strict"), "defer_loading": tool.get("defer_loading")}


def _tool_changes(body: dict[str, Any]) -> Iterator[tuple[str, Block]]:
    for where, sent in objects(body, "messages"):
        if sent.get("role") == "system" and not isinstance(sent.get("content"), str):
            blocks = objects(sent, "content", where)
            yield from ((place, block) for place, block in blocks if block.get("type") in _TOOL_CHANGES)


def _changed(functions: list[dict[str, Any]], changes: list[tuple[str, Block]]) -> list[dict[str, Any]]:
    """A tool that is removed and added again has its old place. One that is added by name is no longer deferred."""
    by_name = {function["name"]: function for function in functions}
    is_offered = dict.fromkeys(by_name, True)
    for place, block in changes:
        tool = required(block, "tool", dict, place)
        where = f"{place}.tool"
        is_addition = block["type"] == "tool_addition"
        if tool.get("type") == "tool_definition":
            function = _function(required(tool, "definition", dict, where), f"{where}.definition")
        elif (name := required(tool, "name", str, where)) not in by_name:
            raise RequestError(f"`{where}` names a tool that is not in `tools`.", param=where)
        else:
            function = by_name[name] | {"defer_loading": None} if is_addition else by_name[name]
        by_name[function["name"]] = function
        is_offered[function["name"]] = is_addition
    return [function for name, function in by_name.items() if is_offered[name]]
