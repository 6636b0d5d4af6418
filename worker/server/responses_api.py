"""OpenAI's Responses API: its requests as chats, and its replies."""

import contextlib
import itertools
import json
import secrets
import time
from collections.abc import Callable
from typing import Any

from ..engines import OWN
from ..net.fields import objects, optional, required
from ..protocol.errors import RequestError
from ..rendering.chat import RESPONSES
from ..rendering.response_items import Item
from .generation import Generation, Piece
from .options import Options
from .replies import Reply, typed_event
from .unsupported import refuse_unless_neutral

_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "background": (False,),
    "conversation": (),
    "prompt": (),
    "truncation": ("disabled",),
    "max_tool_calls": (),
    "top_logprobs": (0,),
    "logprobs": (False,),
    "n": (1,),
}
_NEUTRAL_TEXT: dict[str, tuple[object, ...]] = {"verbosity": ("medium",)}
# The members of a request that its response repeats, with their defaults.
_ECHOED: dict[str, object] = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "store": True,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}


def chat_of(body: dict[str, Any], items: list[Item]) -> dict[str, Any]:
    """The chat that gives the same answer. `items` are the whole conversation, earlier responses included."""
    refuse_unless_neutral(body, _NEUTRAL_VALUES)
    text = optional(body, "text", dict) or {}
    refuse_unless_neutral(text, _NEUTRAL_TEXT, "text.")
    form = optional(text, "format", dict, "text")
    choice = body.get("tool_choice")
    if isinstance(choice, dict) and choice.get("type") in ("function", "custom"):
        choice = {"type": "function", "function": {"name": required(choice, "name", str, "tool_choice")}}
    if "message.output_text.logprobs" in (optional(body, "include", list) or ()):
        refuse_unless_neutral(body, {"include": ()})
    max_tokens = body.get("max_output_tokens")
    if max_tokens is not None and (type(max_tokens) is not int or max_tokens < 1):
        raise RequestError("`max_output_tokens` must be a whole number above 0", param="max_output_tokens")
    chat = OWN.chat.convert(RESPONSES, body | {"input": items, "previous_response_id": None}, None)
    return {
        **body,
        **chat,
        "max_tokens": max_tokens,
        "reasoning": None,
        "response_format": {"type": form.get("type"), "json_schema": form} if form else None,
        "tool_choice": choice,
    }


class ResponseReply(Reply):
    """A whole reply is built by the same steps as a stream. `keep` is given the response before the client has it."""

    def __init__(
        self,
        generation: Generation,
        options: Options,
        request_id: str,
        model: str,
        body: dict[str, Any],
        keep: Callable[[dict[str, Any]], None],
    ) -> None:
        super().__init__(generation, options, request_id, model)
        self._keep = keep
        self._calls = _call_members(body)
        self._numbers = itertools.count()
        self._items: list[Item] = []
        self._parts: list[str] = []  # of the last item: its text, or its arguments
        self._is_cut = False
        self._response: dict[str, Any] = {
            "id": f"resp_{secrets.token_hex(16)}",  # whoever has it can read the conversation
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **{name: default if body.get(name) is None else body[name] for name, default in _ECHOED.items()},
        }

    def whole(self, pieces: list[Piece]) -> dict[str, Any]:
        for piece in pieces:
            self.event(piece)
        self.ending()
        return self._response

    def preamble(self) -> bytes:
        return self._emit("created", response=self._response) + self._emit("in_progress", response=self._response)

    def event(self, piece: Piece) -> bytes:
        events = []
        if piece.reasoning:
            if not self._items:
                events.append(self._begin({"id": _id("rs"), "type": "reasoning", "summary": [], "content": []}))
                events.append(self._of_item("content_part.added", content_index=0, part=_reasoning_part("")))
            self._parts.append(piece.reasoning)
            events.append(self._of_item("reasoning_text.delta", content_index=0, delta=piece.reasoning))
        if piece.text:
            if not (self._items and self._items[-1]["type"] == "message"):
                events.append(self._begin({"id": _id("msg"), "type": "message", "role": "assistant", "content": []}))
                events.append(self._of_item("content_part.added", content_index=0, part=_text_part("")))
            self._parts.append(piece.text)
            events.append(self._of_item("output_text.delta", content_index=0, delta=piece.text, logprobs=[]))
        for call in piece.calls:
            if call.name is not None:
                members = self._calls.get(call.name) or {"type": "function_call", "name": call.name, "arguments": ""}
                events.append(self._begin({"id": _id("fc"), "call_id": call.id} | members))
            self._parts.append(call.arguments)
            if self._items[-1]["type"] == "function_call":
                events.append(self._of_item("function_call_arguments.delta", delta=call.arguments))
        self._is_cut = piece.finish_reason == "length"
        return b"".join(events)

    def ending(self) -> bytes:
        status = "incomplete" if self._is_cut else "completed"
        closed = self._close(status)
        details = {"reason": "max_output_tokens"} if self._is_cut else None
        self._response |= {
            "status": status,
            "output": self._items,
            "incomplete_details": details,
            "usage": self._usage(),
        }
        self._keep(self._response)
        return closed + self._emit(status, response=self._response)

    def failure(self, error: RequestError) -> bytes:
        return error.event(RESPONSES, self._response, next(self._numbers))

    def _begin(self, item: Item) -> bytes:
        closed = self._close("completed")
        self._items.append(item | {"status": "in_progress"})
        self._parts = []
        return closed + self._emit("output_item.added", output_index=len(self._items) - 1, item=self._items[-1])

    def _close(self, status: str) -> bytes:
        if not self._items:
            return b""
        item, text = self._items[-1], "".join(self._parts)
        item["status"] = status
        if item["type"] == "message":
            item["content"] = [_text_part(text)]
            events = self._of_item("output_text.done", content_index=0, text=text, logprobs=[])
            events += self._of_item("content_part.done", content_index=0, part=item["content"][0])
        elif item["type"] == "reasoning":
            item["content"] = [_reasoning_part(text)]
            events = self._of_item("reasoning_text.done", content_index=0, text=text)
            events += self._of_item("content_part.done", content_index=0, part=item["content"][0])
        elif item["type"] == "function_call":
            item["arguments"] = text
            events = self._of_item("function_call_arguments.done", name=item["name"], arguments=text)
        else:
            item["input"] = _custom_input(text)
            events = self._of_item("custom_tool_call_input.done", input=item["input"])
        return events + self._emit("output_item.done", output_index=len(self._items) - 1, item=item)

    def _of_item(self, kind: str, **members: Any) -> bytes:
        return self._emit(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **members)

    def _emit(self, kind: str, **members: Any) -> bytes:
        return typed_event(f"response.{kind}", sequence_number=next(self._numbers), **members)

    def _usage(self) -> dict[str, Any]:
        output_tokens = self._generation.completion_tokens
        return {
            "input_tokens": self._prompt_tokens,
            "input_tokens_details": {"cached_tokens": self._generation.hit.tokens},
            "output_tokens": output_tokens,
            "output_tokens_details": {"reasoning_tokens": self._generation.reasoning_tokens},
            "total_tokens": self._prompt_tokens + output_tokens,
        }


def _call_members(body: dict[str, Any]) -> dict[str, Item]:
    """How a call of each tool begins, by the name under which the model knows the tool."""
    calls = {}
    for where, tool in objects(body, "tools"):
        is_group = tool.get("type") == "namespace"
        group = {"namespace": tool["name"]} if is_group else {}
        for _, each in objects(tool, "tools", where) if is_group else [(where, tool)]:
            is_custom = each["type"] == "custom"
            kind = (
                {"type": "custom_tool_call", "input": ""} if is_custom else {"type": "function_call", "arguments": ""}
            )
            calls["__".join([*group.values(), each["name"]])] = kind | group | {"name": each["name"]}
    return calls


def _custom_input(arguments: str) -> str:
    """The model is shown a custom tool as a function of one string."""
    with contextlib.suppress(ValueError, RecursionError, LookupError, TypeError, AttributeError):
        return str(json.loads(arguments)["input"].encode().decode())
    return arguments


def _text_part(text: str) -> dict[str, Any]:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _reasoning_part(text: str) -> dict[str, Any]:
    return {"type": "reasoning_text", "text": text}


def _id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(12)}"
