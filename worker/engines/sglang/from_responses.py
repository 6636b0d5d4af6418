"""Turns a /v1/responses body into the chat body that SGLang makes of it."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from ...net.fields import objects, optional, required
from ...rendering.chat import Message
from ...rendering.response_items import (
    CALLS,
    RESULTS,
    Item,
    custom_parameters,
    input_items,
    instructions,
    item_content,
    item_texts,
    reasoning_effort,
    tool_call,
)
from ...rendering.unrenderable import unknown_kind

# SGLang's wording, which is part of the prompt.
_CUSTOM_PARAMETERS = custom_parameters("The freeform text payload for this tool.")
_GRAMMAR_NOTE = "The payload must conform to this {} grammar:\n{}"
_DEVELOPER_LABEL = "Developer instructions:\n"


def chat_of_response(body: dict[str, Any], *, keeps_late_system: bool) -> dict[str, Any]:
    messages = instructions(body) + [_joined(run) for run in _runs(body)]
    tools = [_tool(tool, where) for where, tool in objects(body, "tools") if tool.get("type") != "namespace"]
    return {
        "messages": messages if keeps_late_system else _with_one_system_message(messages),
        "tools": tools or None,
        "tool_choice": _tool_choice(body) if tools else None,
        "chat_template_kwargs": body.get("chat_template_kwargs"),
        "reasoning_effort": reasoning_effort(body),
    }


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    rules = [text for message in messages if message["role"] == "system" for text in item_texts(message, "content")]
    others = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": "\n\n".join(rules)}, *others] if rules else others


def _tool_choice(body: dict[str, Any]) -> object:
    choice = body.get("tool_choice")
    if not isinstance(choice, dict):
        return choice
    return {"type": "function", "function": {"name": choice["name"]}} if choice.get("name") else "auto"


def _tool(tool: Item, where: str) -> dict[str, Any]:
    function = {key: tool.get(key) for key in ("name", "description", "parameters")}
    if tool.get("type") == "custom":
        notes = [optional(tool, "description", str, where)]
        form = optional(tool, "format", dict, where) or {}
        if form.get("type") == "grammar":
            notes.append(_GRAMMAR_NOTE.format(form.get("syntax") or "lark", form.get("definition") or ""))
        function |= {"description": "\n\n".join(filter(None, notes)) or None, "parameters": _CUSTOM_PARAMETERS}
    elif tool.get("type") != "function":
        raise unknown_kind(where)
    return {"type": "function", "function": function | {"strict": bool(tool.get("strict"))}}


def _message(item: Item, where: str) -> Message | None:
    kind = item.get("type") or "message"
    if kind in CALLS:
        return {"role": "assistant", "tool_calls": [tool_call(item, where)]}
    if kind in RESULTS:
        output = item_content(item, "output", where)
        if isinstance(output, list) and all(part.get("type") == "text" for part in output):
            output = "".join(item_texts(item, "output", where))
        return {"role": "tool", "tool_call_id": item.get("call_id"), "content": output}
    if kind == "reasoning":
        texts = list(filter(None, item_texts(item, "summary", where)))
        if not texts:
            texts = list(filter(None, item_texts(item, "content", where)))
        if not texts and item.get("encrypted_content"):
            raise unknown_kind(where)
        return {"role": "assistant", "reasoning_content": "\n".join(texts)} if texts else None
    if kind != "message":
        raise unknown_kind(where)
    role = required(item, "role", str, where)
    content = item_content(item, "content", where)
    if role == "developer":
        role = "system"
        if isinstance(content, str):
            content = _DEVELOPER_LABEL + content
        elif first := next((part for part in content if part.get("type") == "text"), None):
            first["text"] = _DEVELOPER_LABEL + first["text"]
    return {"role": role, "content": content, "phase": item.get("phase")}


def _same_answer(answer: Message, more: Message) -> bool:
    if not answer["role"] == more["role"] == "assistant":
        return False
    only_reasoning = answer.keys() == {"role", "reasoning_content"}
    announced_call = answer.get("phase") == "commentary" and "tool_calls" in more
    return answer.get("phase") == more.get("phase") or only_reasoning or announced_call


def _runs(body: dict[str, Any]) -> Iterator[list[Message]]:
    """The items as messages. Those that make up one answer come together."""
    run: list[Message] = []
    outline: Message = {}  # the keys and the phase that the run will have once it is joined
    for where, item in input_items(body):
        message = _message(item, where)
        if message is None:
            continue
        if run and _same_answer(outline, message):
            run.append(message)
            outline |= {key: value for key, value in message.items() if value or (key == "phase" and value is not None)}
            continue
        if run:
            yield run
        run = [message]
        outline = dict(message)
    if run:
        yield run


def _joined(run: list[Message]) -> Message:
    answer = run[0]
    if len(run) == 1:
        return answer
    if phases := [each["phase"] for each in run if each.get("phase") is not None]:
        answer["phase"] = phases[-1]
    if calls := [call for each in run for call in each.get("tool_calls", ())]:
        answer["tool_calls"] = calls
    if thoughts := [each["reasoning_content"] for each in run if "reasoning_content" in each]:
        answer["reasoning_content"] = "\n".join(thoughts)
    if contents := [each["content"] for each in run if each.get("content")]:
        answer["content"] = _joined_content(contents)
    return answer


def _joined_content(contents: list[Any]) -> str | list[dict[str, Any]]:
    """Strings are joined until the first list of parts. From there on, each is a part."""
    texts = list(takewhile(lambda content: isinstance(content, str), contents))
    if len(texts) == len(contents):
        return "\n\n".join(texts)
    pieces = filter(None, ["\n\n".join(texts), *contents[len(texts) :]])
    lists = ([{"type": "text", "text": piece}] if isinstance(piece, str) else piece for piece in pieces)
    return [part for parts in lists for part in parts]
