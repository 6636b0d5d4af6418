"""Turns an OpenAI chat request into what a chat template sees, in the way SGLang does."""

import json
from typing import Any

from ...net.fields import expect, objects, optional, required
from ...protocol.errors import RequestError
from ...rendering.chat import Message, without_nulls
from ...rendering.media import Mark
from ...rendering.unrenderable import not_renderable, unknown_kind
from .thinking import thinking_variables


def template_variables(body: dict[str, Any]) -> dict[str, Any]:
    """Every variable but `messages`. A request cannot switch the generation prompt off, or give `documents`."""
    kwargs = optional(body, "chat_template_kwargs", dict) or {}
    if kwargs.get("chat_template") is not None:
        raise not_renderable("The request brings its own template.", "chat_template_kwargs.chat_template")
    variables = {"documents": None} | thinking_variables(body)
    variables |= {name: value for name, value in kwargs.items() if (name, value) != ("reasoning_effort", None)}
    return variables | {"tools": _tools(body), "add_generation_prompt": True}


def template_messages(body: dict[str, Any], *, as_parts: bool) -> tuple[list[Message], str]:
    """The messages, and the start of an answer to continue, which is tokenized apart and follows the prompt."""
    sent = required(body, "messages", list)
    if not sent:
        raise RequestError("`messages` must hold at least one message.", param="messages")
    *earlier, last = [_message(item, f"messages[{index}]", as_parts) for index, item in enumerate(sent)]
    if last["role"] == "assistant" and isinstance(last["content"], str):
        if optional(body, "continue_final_message", bool):
            return earlier, last["content"]
        if "reasoning_content" not in last:
            last = {"role": "user", "content": last["content"]}
    return [*earlier, last], ""


def _message(item: object, where: str, as_parts: bool) -> Message:
    sent = expect(item, dict, where)
    role = required(sent, "role", str, where).lower()
    content, thoughts = _content(sent.get("content"), where, as_parts, role)
    message: Message = {"role": role, "content": content}
    if role == "user":
        return message
    message |= {key: optional(sent, key, str, where) for key in ("tool_call_id", "name", "phase", "reasoning_content")}
    if role == "assistant" and message["reasoning_content"] is None:
        reasoning = optional(sent, "reasoning", str, where)
        message["reasoning_content"] = thoughts if reasoning is None else reasoning
    if (calls := optional(sent, "tool_calls", list, where)) is not None:
        message["tool_calls"] = [_tool_call(call, f"{where}.tool_calls[{n}]") for n, call in enumerate(calls)]
    if (tools := optional(sent, "tools", list, where)) is not None:
        message["tools"] = [_tool(tool, f"{where}.tools[{n}]") for n, tool in enumerate(tools)]
    if as_parts and isinstance(sent.get("content"), list):
        message["content"] = message.pop("content")  # last, for a template that prints a whole message
    return without_nulls(message)


def _content(content: object, where: str, as_parts: bool, role: str) -> tuple[object, str | None]:
    """A string stays one, whatever the template takes. Thinking parts come back apart."""
    if content is None or isinstance(content, str):
        return content or "", None
    parts = []
    thoughts = []
    for place, part in objects({"content": content}, "content", where):
        kind = required(part, "type", str, place)
        if kind in ("text", "input_text"):
            parts.append({"type": "text", "text": required(part, "text", str, place)})
        elif kind == "tool_reference":
            parts.append({"type": kind, "name": required(part, "name", str, place)})
        elif kind in ("thinking", "reasoning"):
            thoughts.append(required(part, "text" if part.get("thinking") is None else "thinking", str, place))
        else:
            raise unknown_kind(place)
    thought = "".join(thoughts) if thoughts else None
    texts = [part["text"] for part in parts if "text" in part]
    is_only_text = len(texts) == len(parts) and not any(isinstance(text, Mark) for text in texts)
    if as_parts and not (role == "tool" and is_only_text):
        return parts, thought
    return " ".join(texts), thought


def _tool_call(item: object, where: str) -> dict[str, Any]:
    call = expect(item, dict, where)
    sent = required(call, "function", dict, where)
    arguments = sent.get("arguments")
    if isinstance(arguments, str):
        try:
            arguments = expect(json.loads(arguments), dict, f"{where}.function.arguments")
        except (ValueError, RecursionError):
            param = f"{where}.function.arguments"
            raise RequestError(f"`{param}` must be valid JSON.", param=param) from None
    function = {"name": required(sent, "name", str, f"{where}.function"), "arguments": arguments}
    return {"id": call.get("id"), "index": call.get("index"), "type": "function", "function": function}


def _tools(body: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Only those that the model may call."""
    choice = body.get("tool_choice")
    tools = [_tool(item, f"tools[{index}]") for index, item in enumerate(optional(body, "tools", list) or [])]
    if isinstance(choice, dict):
        name = required(choice, "function", dict, "tool_choice").get("name")
        tools = [tool for tool in tools if tool["function"]["name"] == name]
    return tools if tools and choice != "none" else None


def _tool(item: object, where: str) -> dict[str, Any]:
    """Known keys in the client's order, and then those that it left out."""
    tool = expect(item, dict, where)
    sent = required(tool, "function", dict, where)
    deferred = optional(tool, "defer_loading", bool, where)
    known = {
        "description": sent.get("description"),
        "name": required(sent, "name", str, f"{where}.function"),
        "parameters": sent.get("parameters"),
    }
    options = {"strict": sent.get("strict"), "defer_loading": sent.get("defer_loading", deferred)}
    known |= without_nulls(options)
    function = {key: known[key] for key in sent if key in known} | known
    shown = {"type": tool.get("type", "function"), "function": function}
    return shown if deferred is None else shown | {"defer_loading": deferred}
