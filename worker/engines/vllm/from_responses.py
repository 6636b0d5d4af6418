"""Turns a /v1/responses body into the chat body that vLLM makes of it."""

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

# vLLM's wording, which is part of the prompt.
_CUSTOM_PARAMETERS = custom_parameters("The text payload for this tool.")
_GRAMMAR_NOTE = "The `input` argument must match this {} grammar:\n{}"
_FUNCTION_KEYS = ("name", "description", "parameters", "strict", "defer_loading")


def chat_of_response(body: dict[str, Any]) -> dict[str, Any]:
    messages = instructions(body)
    unfinished = False
    for where, item in input_items(body):
        kind = item.get("type") or "message"
        unfinished = kind in ("message", "reasoning") and item.get("status") in ("in_progress", "incomplete")
        if kind in CALLS:
            _add_call(messages, item, where)
        elif kind in RESULTS:
            content = item_content(item, "output", where)
            messages.append({"role": "tool", "content": content, "tool_call_id": item.get("call_id")})
        elif kind == "reasoning":
            texts = item_texts(item, "content", where) or item_texts(item, "summary", where) or [""]
            _fill_answer(messages, "reasoning", texts[0])
        elif kind != "message":
            raise unknown_kind(where)
        elif item.get("role") == "assistant":
            texts = item_texts(item, "content", where) or [""]
            _fill_answer(messages, "content", texts[0])
        else:
            messages.append({"role": item.get("role"), "content": item_content(item, "content", where)})
    functions = [function for where, tool in objects(body, "tools") for function in _functions(tool, where)]
    return {
        "messages": messages,
        "tools": [{"type": "function", "function": function} for function in functions] or None,
        "chat_template_kwargs": body.get("chat_template_kwargs"),
        "reasoning_effort": reasoning_effort(body),
        "add_generation_prompt": not unfinished,
        "continue_final_message": unfinished,
    }


def _add_call(messages: list[Message], item: Item, where: str) -> None:
    namespace = optional(item, "namespace", str, where)
    call = tool_call(item, where, f"{namespace}__" if namespace else "")
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant"})
    messages[-1].setdefault("tool_calls", []).append(call)


def _fill_answer(messages: list[Message], key: str, text: str) -> None:
    """One answer has one text and one reasoning; a second of either opens the next answer."""
    if messages and messages[-1]["role"] == "assistant" and key not in messages[-1]:
        messages[-1][key] = text
    else:
        messages.append({"role": "assistant", key: text})


def _functions(tool: Item, where: str) -> list[dict[str, Any]]:
    if tool.get("type") != "namespace":
        return [_function(tool, where, "")]
    prefix = required(tool, "name", str, where) + "__"
    return [_function(member, place, prefix) for place, member in objects(tool, "tools", where)]


def _function(tool: Item, where: str, name_prefix: str) -> dict[str, Any]:
    match tool.get("type"):
        case "function":
            function = {key: tool[key] for key in _FUNCTION_KEYS if key in tool}
        case "custom":
            function = _custom_function(tool, where)
        case _:
            raise unknown_kind(where)
    return function | {"name": name_prefix + required(tool, "name", str, where)}


def _custom_function(tool: Item, where: str) -> dict[str, Any]:
    description = optional(tool, "description", str, where)
    form = optional(tool, "format", dict, where) or {}
    if form.get("type") == "grammar":
        note = _GRAMMAR_NOTE.format(form.get("syntax"), form.get("definition"))
        description = f"{description}\n\n{note}" if description else note
    return {"description": description, "parameters": _CUSTOM_PARAMETERS, "defer_loading": tool.get("defer_loading")}
