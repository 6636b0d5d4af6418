"""Turns an OpenAI chat request into what a chat template sees, for our own worker and engines that render alike.

One differing character changes every later block hash.
"""

import json
from operator import itemgetter
from typing import Any

from ..net.fields import expect, optional, required
from ..protocol.errors import RequestError
from .chat import Message
from .media import Mark
from .unrenderable import OwnLimitError

BILLING_HEADER = "x-anthropic-billing-header"

_PLAIN_ROLES = ("user", "assistant")  # with nothing but a text, such a message needs no checks
_role = itemgetter("role")
_TEXT_KEY_BY_PART_TYPE = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}


class _ToolName(str):
    """A `tool_reference` part. A template that takes strings sees only the name."""


def template_variables(body: dict[str, Any]) -> dict[str, Any]:
    """Every variable but `messages`. Always has `tools`, `documents` and the two flags for the prompt's end."""
    kwargs = optional(body, "chat_template_kwargs", dict) or {}
    for parent, param in ((body, "chat_template"), (kwargs, "chat_template_kwargs.chat_template")):
        if parent.get("chat_template") is not None:
            raise OwnLimitError(f"A request cannot bring its own template: remove `{param}`.", param=param)
    variables: dict[str, Any] = {"tools": _tools(body), "documents": None}
    variables |= {name: value for name, value in kwargs.items() if value not in (None, "auto")}
    variables["add_generation_prompt"] = optional(body, "add_generation_prompt", bool) is not False
    variables["continue_final_message"] = optional(body, "continue_final_message", bool) is True
    if variables["add_generation_prompt"] and variables["continue_final_message"]:
        raise RequestError(
            "`continue_final_message` needs `add_generation_prompt` set to false.", param="continue_final_message"
        )
    if (documents := optional(body, "documents", list)) is not None:
        variables["documents"] = [expect(item, dict, f"documents[{index}]") for index, item in enumerate(documents)]
    if (effort := optional(body, "reasoning_effort", str)) is not None:
        variables["reasoning_effort"] = effort
        if "enable_thinking" not in kwargs:
            variables["enable_thinking"] = effort != "none"
    return variables


def template_messages(body: dict[str, Any], *, as_parts: bool, knows_developer: bool) -> list[Message]:
    """Each `content` comes back as a string, or with `as_parts` as a list of text parts."""
    sent = required(body, "messages", list)
    if not sent:
        raise RequestError("`messages` must hold at least one message.", param="messages")
    messages: list[Message] = []
    for index, item in enumerate(sent):
        if type(item) is dict and len(item) == 2:  # the fast path, for a role and a text
            role = item.get("role")
            text = item.get("content")
            if type(text) is str and role in _PLAIN_ROLES:
                messages.append({"role": role, "content": [{"type": "text", "text": text}] if as_parts else text})
                continue
        messages.append(_message(item, f"messages[{index}]", as_parts))
    if not knows_developer and "developer" in map(_role, messages):
        return _developer_as_system(messages)
    return messages


def _message(item: object, where: str, as_parts: bool) -> Message:
    sent = expect(item, dict, where)
    role = required(sent, "role", str, where)
    texts = _texts(sent.get("content"), where)
    if role == "assistant" and not sent.get("content"):
        refusal = optional(sent, "refusal", str, where)
        if refusal:
            texts = [refusal]
    if role == "system":
        texts = _without_billing_header(texts)
    message: Message = {"role": role}
    marks = [text for text in texts if isinstance(text, Mark)]
    if marks and not as_parts:  # in a string, a message's media stand before all of its text
        texts = [*marks, *(text for text in texts if not isinstance(text, Mark))]
    if as_parts and (role != "tool" or any(isinstance(text, Mark | _ToolName) for text in texts)):
        message["content"] = [_shown_part(text) for text in texts]
    else:
        message["content"] = "\n".join(texts if as_parts else filter(None, texts))
    if role == "assistant":
        if calls := optional(sent, "tool_calls", list, where):
            message["tool_calls"] = [_tool_call(call, f"{where}.tool_calls[{n}]") for n, call in enumerate(calls)]
        reasoning = optional(sent, "reasoning", str, where)
        if reasoning is None:
            reasoning = optional(sent, "reasoning_content", str, where)
        if reasoning is not None:
            # Since 5.21, transformers adds the name `thinking`, as a message's first key.
            message = {"thinking": reasoning} | message | {"reasoning": reasoning, "reasoning_content": reasoning}
    elif role == "tool":
        call_id = optional(sent, "tool_call_id", str, where)
        if call_id is not None:
            message["tool_call_id"] = call_id
    if (name := optional(sent, "name", str, where)) is not None:
        message["name"] = name
    if role == "developer":
        message["tools"] = optional(sent, "tools", list, where)
    return message


def _shown_part(text: str) -> dict[str, str]:
    return {"type": "tool_reference", "name": text} if isinstance(text, _ToolName) else {"type": "text", "text": text}


def _texts(content: object, where: str) -> list[str]:
    if isinstance(content, str):
        return [content]
    if content is None:
        return []
    if not isinstance(content, list):
        raise RequestError(f"`{where}.content` must be a string or a list of parts.", param=f"{where}.content")
    return [_part_text(part, f"{where}.content[{index}]") for index, part in enumerate(content)]


def _part_text(item: object, where: str) -> str:
    if isinstance(item, str):
        return item
    part = expect(item, dict, where)
    if part.get("type") == "tool_reference":
        return _ToolName(required(part, "name", str, where))
    key = _TEXT_KEY_BY_PART_TYPE.get(required(part, "type", str, where))
    if key is None:
        raise OwnLimitError(
            f"`{where}` is not text, and only text is supported.", code="unsupported_content", param=where
        )
    return required(part, key, str, where)


def _without_billing_header(texts: list[str]) -> list[str]:
    """Some clients open the system prompt with a line of billing details, which would keep prefixes apart."""
    kept = []
    for text in texts:
        if not text.startswith(BILLING_HEADER):
            kept.append(text)
        elif rest := text.partition("\n")[2]:
            kept.append(rest)
    return kept


def _tool_call(item: object, where: str) -> dict[str, Any]:
    call = expect(item, dict, where)
    function = required(call, "function", dict, where)
    required(function, "name", str, f"{where}.function")
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = None
    return call | {"function": function | {"arguments": arguments if isinstance(arguments, dict) else {}}}


def _developer_as_system(messages: list[Message]) -> list[Message]:
    """Many templates take a system message only in first place, so several are merged there."""
    instructions = [message for message in messages if message["role"] in ("system", "developer")]
    rest = [message for message in messages if message["role"] not in ("system", "developer")]
    if len(instructions) == 1 and instructions[0] is messages[0]:
        return [{key: value for key, value in messages[0].items() if key != "tools"} | {"role": "system"}, *rest]
    texts = ("\n".join(_texts(message["content"], "")) for message in instructions)
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *rest]


def _tools(body: dict[str, Any]) -> list[dict[str, Any]] | None:
    tools = optional(body, "tools", list)
    return [_tool(item, f"tools[{index}]") for index, item in enumerate(tools)] if tools else None


def _tool(item: object, where: str) -> dict[str, Any]:
    """Known keys in a fixed order. Inside `parameters` the client's order stays."""
    tool = expect(item, dict, where)
    if tool.get("type", "function") != "function":
        raise OwnLimitError(f'`{where}.type` must be "function".', param=f"{where}.type")
    sent = required(tool, "function", dict, where)
    where += ".function"
    function: dict[str, Any] = {
        "name": required(sent, "name", str, where),
        "description": optional(sent, "description", str, where),
        "parameters": optional(sent, "parameters", dict, where),
    }
    if (strict := optional(sent, "strict", bool, where)) is not None:
        function["strict"] = strict
    deferred = optional(tool, "defer_loading", bool, where.removesuffix(".function"))
    function_deferred = optional(sent, "defer_loading", bool, where)
    if deferred is not None or function_deferred is not None:
        function["defer_loading"] = deferred if function_deferred is None else function_deferred
    return {"type": "function", "function": function} | ({} if deferred is None else {"defer_loading": deferred})
