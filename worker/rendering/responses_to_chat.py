"""Turns a /v1/responses body into the chat body that vLLM, or SGLang, makes of it before rendering."""

import json
from collections.abc import Iterator
from typing import Any

from ..protocol.fields import objects, optional, required
from .messages import Message
from .template import ChatTemplate
from .unrenderable import not_renderable

Item = dict[str, Any]

_STORED_ON_THE_ENGINE = ("previous_response_id", "conversation", "prompt")
_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
# Both engines show a custom tool as a function with these parameters, so their wording is part of the prompt.
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The freeform text payload for this tool."}},
    "required": ["input"],
    "additionalProperties": False,
}
_SGLANG_GRAMMAR_NOTE = "The payload must conform to this {} grammar:\n{}"
_SGLANG_DEVELOPER_LABEL = "Developer instructions:\n"


def vllm_chat_of_response(body: dict[str, Any]) -> dict[str, Any]:
    messages = _instructions(body)
    unfinished = False
    for where, item in _items(body):
        kind = item.get("type") or "message"
        unfinished = kind in ("message", "reasoning") and item.get("status") in ("in_progress", "incomplete")
        if kind in _CALLS:
            namespace = optional(item, "namespace", str, where)
            call = _call(item, where, f"{namespace}__" if namespace else "")
            if not messages or messages[-1].get("role") != "assistant":
                messages.append({"role": "assistant"})
            messages[-1]["tool_calls"] = [*(optional(messages[-1], "tool_calls", list) or []), call]
        elif kind in _RESULTS:
            messages.append({"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")})
        elif kind == "reasoning":
            texts = _texts(item, "content", where) or _texts(item, "summary", where) or [""]
            _fill_answer(messages, "reasoning", texts[0])
        elif kind != "message":
            raise _unknown(where)
        elif item.get("role") == "assistant" and (texts := _texts(item, "content", where)):
            _fill_answer(messages, "content", texts[0])
        else:
            messages.append(dict(item))
    tools = [tool for where, sent in objects(body, "tools") for tool in _vllm_tools(sent, where)]
    return {
        "messages": messages,
        "tools": tools or None,
        "chat_template_kwargs": body.get("chat_template_kwargs"),
        "reasoning_effort": _effort(body),
        "add_generation_prompt": not unfinished,
        "continue_final_message": unfinished,
    }


def sglang_chat_of_response(body: dict[str, Any], template: ChatTemplate) -> dict[str, Any]:
    messages = _instructions(body)
    for where, item in _items(body):
        message = _sglang_message(item, where)
        if message and messages and _same_answer(messages[-1], message):
            _extend_answer(messages[-1], message)
        elif message:
            messages.append(message)
    if not template.shows_late_system:
        rules = [text for message in messages if message["role"] == "system" for text in _texts(message, "content")]
        others = [message for message in messages if message["role"] != "system"]
        messages = [{"role": "system", "content": "\n\n".join(rules)}, *others] if rules else others
    choice = body.get("tool_choice")
    if isinstance(choice, dict):
        choice = {"function": choice} if choice.get("name") else "auto"
    return {
        "messages": messages,
        "tools": [tool for where, sent in objects(body, "tools") for tool in _sglang_tools(sent, where)],
        "tool_choice": choice,
        "chat_template_kwargs": body.get("chat_template_kwargs"),
        "reasoning_effort": _effort(body),
    }


def _instructions(body: dict[str, Any]) -> list[Message]:
    instructions = optional(body, "instructions", str)
    return [{"role": "system", "content": instructions}] if instructions else []


def _items(body: dict[str, Any]) -> Iterator[tuple[str, Item]]:
    for key in _STORED_ON_THE_ENGINE:
        if body.get(key) is not None:
            raise not_renderable(f"`{key}` names text that only the engine has.", key)
    if isinstance(body.get("input"), str):
        return iter([("input", {"role": "user", "content": body["input"]})])
    required(body, "input", list)
    return objects(body, "input")


def _effort(body: dict[str, Any]) -> str | None:
    return optional(optional(body, "reasoning", dict) or {}, "effort", str, "reasoning")


def _texts(item: Item, key: str, where: str = "") -> list[str]:
    if isinstance(item.get(key), str):
        return [item[key]]
    return [required(part, "text", str, place) for place, part in objects(item, key, where) if "text" in part]


def _unknown(where: str) -> Exception:
    return not_renderable(f"`{where}` is of a kind that only the engine can render.", where)


def _call(item: Item, where: str, namespace: str = "") -> dict[str, Any]:
    if item["type"] == "custom_tool_call":
        arguments = json.dumps({"input": optional(item, "input", str, where) or ""})
    else:
        arguments = optional(item, "arguments", str, where) or "{}"
    function = {"name": namespace + required(item, "name", str, where), "arguments": arguments}
    return {"id": required(item, "call_id", str, where), "function": function, "type": "function"}


def _fill_answer(messages: list[Message], key: str, text: str) -> None:
    """One answer has one text and one reasoning; a second of either opens the next answer."""
    if messages and messages[-1].get("role") == "assistant" and messages[-1].get(key) is None:
        messages[-1][key] = text
    else:
        messages.append({"role": "assistant", key: text})


def _vllm_tools(tool: Item, where: str) -> list[dict[str, Any]]:
    match tool.get("type"):
        case "function":
            functions = [tool]
        case "custom":
            functions = [{key: tool.get(key) for key in ("name", "description")} | {"parameters": _CUSTOM_PARAMETERS}]
        case "namespace":
            prefix = required(tool, "name", str, where) + "__"
            members = (member for member in objects(tool, "tools", where) if member[1].get("type") == "function")
            functions = [member | {"name": prefix + required(member, "name", str, place)} for place, member in members]
        case _:
            raise _unknown(where)
    return [{"function": function} for function in functions]


def _sglang_tools(tool: Item, where: str) -> list[dict[str, Any]]:
    function = {key: tool.get(key) for key in ("name", "description", "parameters")}
    match tool.get("type"):
        case "function":
            pass
        case "custom":
            notes = [optional(tool, "description", str, where)]
            if (form := optional(tool, "format", dict, where) or {}).get("type") == "grammar":
                notes.append(_SGLANG_GRAMMAR_NOTE.format(form.get("syntax") or "lark", form.get("definition") or ""))
            function |= {"description": "\n\n".join(filter(None, notes)) or None, "parameters": _CUSTOM_PARAMETERS}
        case "namespace":
            return []
        case _:
            raise _unknown(where)
    return [{"function": function | {"strict": bool(tool.get("strict"))}}]


def _sglang_message(item: Item, where: str) -> Message | None:
    kind = item.get("type") or "message"
    if kind in _CALLS:
        return {"role": "assistant", "tool_calls": [_call(item, where)]}
    if kind in _RESULTS:
        output = _sglang_content(item, "output", where)
        if isinstance(output, list) and all(part.get("type") == "text" for part in output):
            output = "".join(_texts(item, "output", where))
        return {"role": "tool", "tool_call_id": item.get("call_id"), "content": output}
    if kind == "reasoning":
        texts = [*filter(None, _texts(item, "summary", where))] or [*filter(None, _texts(item, "content", where))]
        if not texts and item.get("encrypted_content"):
            raise _unknown(where)
        return {"role": "assistant", "reasoning_content": "\n".join(texts)} if texts else None
    if kind != "message":
        raise _unknown(where)
    role, content = required(item, "role", str, where), _sglang_content(item, "content", where)
    if role == "developer":
        role = "system"
        if isinstance(content, str):
            content = _SGLANG_DEVELOPER_LABEL + content
        elif first := next((part for part in content if part.get("type") == "text"), None):
            first["text"] = _SGLANG_DEVELOPER_LABEL + first["text"]
    return {"role": role, "content": content, "phase": item.get("phase")}


def _sglang_content(item: Item, key: str, where: str) -> str | list[dict[str, Any]]:
    if isinstance(text := item.get(key), str):
        return text
    return [
        {"type": "text", "text": required(part, "text", str, place)}
        if part.get("type") in ("text", "input_text", "output_text")
        else part
        for place, part in objects(item, key, where)
    ]


def _same_answer(answer: Message, more: Message) -> bool:
    if not answer["role"] == more["role"] == "assistant":
        return False
    only_reasoning = answer.keys() == {"role", "reasoning_content"}
    announced_call = answer.get("phase") == "commentary" and "tool_calls" in more
    return answer.get("phase") == more.get("phase") or only_reasoning or announced_call


def _extend_answer(answer: Message, more: Message) -> None:
    if more.get("phase") is not None:
        answer["phase"] = more["phase"]
    if "tool_calls" in more:
        answer["tool_calls"] = answer.get("tool_calls", []) + more["tool_calls"]
    if "reasoning_content" in more:
        thoughts = [answer.get("reasoning_content"), more["reasoning_content"]]
        answer["reasoning_content"] = "\n".join(filter(None, thoughts))
    contents: list[Any] = [content for content in (answer.get("content"), more.get("content")) if content]
    if contents and all(isinstance(content, str) for content in contents):
        answer["content"] = "\n\n".join(contents)
    elif contents:
        lists = ([{"type": "text", "text": content}] if isinstance(content, str) else content for content in contents)
        answer["content"] = [part for parts in lists for part in parts]
