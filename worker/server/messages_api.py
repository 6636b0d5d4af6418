"""Anthropic's Messages API: its requests as chats, and its replies."""

import json
from typing import Any

from ..engines import OWN
from ..net.fields import optional, required
from ..protocol.errors import RequestError
from ..rendering.chat import MESSAGES
from .generation import Generation, Piece
from .options import Options
from .replies import Reply, typed_event
from .unsupported import refuse_unless_neutral

_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {"mcp_servers": ([],), "container": (), "n": (1,)}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


def chat_of(body: dict[str, Any]) -> dict[str, Any]:
    """The chat that gives the same answer. The worker's own fields, such as `cache_salt`, stay as they are."""
    refuse_unless_neutral(body, _NEUTRAL_VALUES)
    form = optional(optional(body, "output_config", dict) or {}, "format", dict, "output_config")
    form = form or optional(body, "output_format", dict)  # its name in the beta
    choice = optional(body, "tool_choice", dict) or {}
    return {
        **body,
        **OWN.chat.convert(MESSAGES, body, None),
        "stop": optional(body, "stop_sequences", list),
        "tool_choice": _tool_choice(choice),
        "response_format": {"type": form.get("type"), "json_schema": form} if form else None,
        "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
        "thinking": None,
    }


def _tool_choice(choice: dict[str, Any]) -> object:
    if choice.get("type") == "tool":
        return {"type": "function", "function": {"name": required(choice, "name", str, "tool_choice")}}
    return "required" if choice.get("type") == "any" else choice.get("type")


class MessageReply(Reply):
    """A whole reply is built by the same steps as a stream."""

    def __init__(self, generation: Generation, options: Options, request_id: str, model: str) -> None:
        super().__init__(generation, options, request_id, model)
        self._blocks: list[dict[str, Any]] = []
        self._parts: list[list[str]] = []  # of each block: its text, or its arguments
        self._end: dict[str, str | None] = {"stop_reason": None, "stop_sequence": None}

    def whole(self, pieces: list[Piece]) -> dict[str, Any]:
        for piece in pieces:
            self.event(piece)
        content = [_filled(block, "".join(parts)) for block, parts in zip(self._blocks, self._parts, strict=True)]
        return self._message(content, self._generation.completion_tokens)

    def preamble(self) -> bytes:
        return typed_event("message_start", message=self._message([], 0))

    def event(self, piece: Piece) -> bytes:
        events = []
        if piece.reasoning:
            if not self._blocks:
                events.append(self._begin({"type": "thinking", "thinking": "", "signature": ""}))
            events.append(self._extend("thinking_delta", "thinking", piece.reasoning))
        if piece.text:
            if not (self._blocks and self._blocks[-1]["type"] == "text"):
                events.append(self._begin({"type": "text", "text": ""}))
            events.append(self._extend("text_delta", "text", piece.text))
        for call in piece.calls:
            if call.name is not None:
                events.append(self._begin({"type": "tool_use", "id": call.id, "name": call.name, "input": {}}))
            events.append(self._extend("input_json_delta", "partial_json", call.arguments))
        if piece.finish_reason:
            reason = _STOP_REASONS[piece.finish_reason]
            stop_string = piece.stop_string if reason == "end_turn" else None
            self._end = {"stop_reason": "stop_sequence" if stop_string else reason, "stop_sequence": stop_string}
        return b"".join(events)

    def ending(self) -> bytes:
        usage = self._usage(self._generation.completion_tokens)
        return self._close() + typed_event("message_delta", delta=self._end, usage=usage) + typed_event("message_stop")

    def failure(self, error: RequestError) -> bytes:
        return error.event(MESSAGES)

    def _begin(self, block: dict[str, Any]) -> bytes:
        closed = self._close()
        self._blocks.append(block)
        self._parts.append([])
        return closed + typed_event("content_block_start", index=len(self._blocks) - 1, content_block=block)

    def _extend(self, kind: str, member: str, text: str) -> bytes:
        self._parts[-1].append(text)
        return typed_event("content_block_delta", index=len(self._blocks) - 1, delta={"type": kind, member: text})

    def _close(self) -> bytes:
        return typed_event("content_block_stop", index=len(self._blocks) - 1) if self._blocks else b""

    def _message(self, content: list[dict[str, Any]], output_tokens: int) -> dict[str, Any]:
        head = {"id": f"msg_{self._request_id}", "type": "message", "role": "assistant", "model": self._model}
        return head | {"content": content, **self._end, "usage": self._usage(output_tokens)}

    def _usage(self, output_tokens: int) -> dict[str, int]:
        """This API leaves what was read from the cache out of `input_tokens`."""
        cached_tokens = self._generation.hit.tokens
        return {
            "input_tokens": self._prompt_tokens - cached_tokens,
            "cache_read_input_tokens": cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": output_tokens,
        }


def _filled(block: dict[str, Any], text: str) -> dict[str, Any]:
    return block | ({"input": _arguments(text)} if block["type"] == "tool_use" else {block["type"]: text})


def _arguments(text: str) -> object:
    """A call that was cut short has no arguments."""
    try:
        arguments = json.loads(text)
        json.dumps(arguments, ensure_ascii=False).encode()  # an escape may have spelt half of a surrogate pair
    except (ValueError, RecursionError):
        return {}
    return arguments if isinstance(arguments, dict) else {}
