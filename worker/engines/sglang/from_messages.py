"""Turns a /v1/messages body into the chat body that SGLang makes of it."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from ...net.fields import objects, optional, required
from ...rendering.anthropic_blocks import Block, block_texts, content_part, result_parts, tool_call, tool_function
from ...rendering.chat import Message, without_nulls
from ...rendering.unrenderable import not_renderable, unknown_kind

_SERVER_TOOLS = ("web_search_", "computer_", "bash_", "text_editor_")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def chat_of_messages(body: dict[str, Any], *, keeps_late_system: bool, reads_reasoning: bool) -> dict[str, Any]:
    """Takes the engine to have a reasoning parser, without which it refuses to think."""
    system = body.get("system")
    is_blank = isinstance(system, str) and not system.strip()
    system_texts = [] if is_blank else list(filter(None, block_texts(body, "system")))
    messages: list[Message] = []
    notes: list[str] = []  # system messages in a row, which go into the turn before them
    for where, sent in _uncleared(body):
        role = required(sent, "role", str, where)
        if role != "system" or keeps_late_system:
            _attach(messages, notes)
            notes = []
            messages += _turn(role, sent, where, reads_reasoning)
        elif text := _system_text(sent, where):
            if messages:
                notes.append(f"<system>{text}</system>")
            else:
                system_texts.append(text)
    _attach(messages, notes)
    if system_texts:
        messages.insert(0, {"role": "system", "content": "\n".join(system_texts)})
    tools = [_tool(tool, where) for where, tool in objects(body, "tools") if not _is_server_tool(tool)]
    return {
        "messages": messages,
        "chat_template_kwargs": _thinking(body),
        "tools": tools or None,
        "tool_choice": _tool_choice(body) if tools else None,
    }


def _uncleared(body: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    turns = list(objects(body, "messages"))
    last_question = max((index for index, (_, sent) in enumerate(turns) if sent.get("role") == "user"), default=0)
    for index, (where, sent) in enumerate(turns):
        if sent.get("clear_at") != "next_user_message" or index >= last_question:
            yield where, sent


def _system_text(sent: dict[str, Any], where: str) -> str:
    if not isinstance(sent.get("content"), str):
        for place, block in objects(sent, "content", where):
            if block.get("type") != "text":
                raise unknown_kind(place)
    return "\n".join(filter(None, map(str.strip, block_texts(sent, "content", where))))


def _turn(role: str, sent: dict[str, Any], where: str, reads_reasoning: bool) -> Iterator[Message]:
    """Tool results stay in their place, and split their message."""
    parts: list[Block] = []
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
                if parts:
                    yield {"role": role, "content": _plain(parts)}
                    parts = []
                yield from _result(block, place)
            case "tool_reference":
                pass
            case _:
                parts.append(content_part(block, place))
    reasoning = "\n".join(filter(None, thoughts)) or None
    if reasoning and not reads_reasoning:
        raise not_renderable("How earlier thinking enters this template depends on the engine's parser.", where)
    if parts or role != "user":
        yield {"role": role, "content": _plain(parts), "tool_calls": calls or None, "reasoning_content": reasoning}


def _result(block: Block, where: str) -> Iterator[Message]:
    """Each run of tool references is a message of its own, and so is each run of other parts."""
    parts = [part for part in result_parts(block, where) if part.get("text") != ""]
    runs = [list(run) for _, run in groupby(parts, key=lambda part: part["type"] == "tool_reference")]
    for run in runs or [[]]:
        yield {"role": "tool", "tool_call_id": block.get("tool_use_id") or "", "content": _plain(run)}


def _attach(messages: list[Message], notes: list[str]) -> None:
    if not notes:
        return
    last = messages[-1]
    if last["role"] not in ("user", "tool"):
        messages.append({"role": "user", "content": "\n\n".join(notes)})
    elif isinstance(last["content"], list):
        last["content"] += [{"type": "text", "text": note} for note in notes]
    else:
        last["content"] = "\n\n".join(filter(None, [last["content"], *notes]))


def _plain(parts: list[Block]) -> object:
    """A single text as a string."""
    return parts[0].get("text", parts) if len(parts) == 1 else parts or ""


def _thinking(body: dict[str, Any]) -> dict[str, Any]:
    """As template variables: on this route an effort does not switch thinking on, as `reasoning_effort` would."""
    variables: dict[str, Any] = {}
    if (thinking := optional(body, "thinking", dict)) is not None:
        enabled = thinking.get("type") != "disabled"
        variables |= {"thinking": enabled, "enable_thinking": enabled}
    if (effort := (optional(body, "output_config", dict) or {}).get("effort")) is not None:
        variables["reasoning_effort"] = "max" if effort == "xhigh" else effort
    return variables


def _is_server_tool(tool: dict[str, Any]) -> bool:
    return str(tool.get("type")).startswith(_SERVER_TOOLS)


def _tool(tool: dict[str, Any], where: str) -> dict[str, Any]:
    function = tool_function(tool, where) | {"strict": tool.get("strict", False)}
    return without_nulls({"type": "function", "function": function, "defer_loading": tool.get("defer_loading")})


def _tool_choice(body: dict[str, Any]) -> object:
    choice = optional(body, "tool_choice", dict) or {}
    if choice.get("type") == "tool":
        return {"type": "function", "function": {"name": choice.get("name")}}
    return _CHOICES.get(str(choice.get("type")))
