"""Reads token counts from a reply as it passes. Nothing here can fail a request."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

MAX_LINE_BYTES = 4 << 20
USAGE_MARK = b'_tokens"'
EVENT = re.compile(rb"[\r\n]+|.+?(?:\n\r?\n|\Z)", re.DOTALL)  # spare blank lines belong to no event


class Usage(Struct):
    """A worker's own counts of a request's tokens, or None where it did not say."""

    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None

    def read(self, document: bytes) -> None:
        """Takes the counts in one JSON reply or event: OpenAI's chat, completions and responses, or Anthropic's."""
        try:
            carrier = msgspec.json.decode(document, type=_Carrier)
        except (ValueError, RecursionError):
            return
        inner = carrier.response or carrier.message
        usage = carrier.usage or (inner.usage if isinstance(inner, _Inner) else None)
        if usage:
            self.take(usage)

    def take(self, usage: Mapping[str, Any]) -> None:
        """From a reply's `usage` member."""
        prompt_tokens = _count(usage, "prompt_tokens", "input_tokens")
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        cached_tokens = _count(details, "cached_tokens") if isinstance(details, dict) else None
        if (read_tokens := _count(usage, "cache_read_input_tokens")) is not None and cached_tokens is None:
            cached_tokens = read_tokens  # Anthropic's `input_tokens` leaves out what was read or written
            if prompt_tokens is not None:
                prompt_tokens += read_tokens + (_count(usage, "cache_creation_input_tokens") or 0)
        self.prompt_tokens = prompt_tokens or self.prompt_tokens
        self.cached_tokens = self.cached_tokens if cached_tokens is None else cached_tokens
        self.output_tokens = _count(usage, "completion_tokens", "output_tokens") or self.output_tokens


class _Inner(Struct):
    usage: dict[str, Any] | None = None


class _Carrier(_Inner):
    response: _Inner | str | None = None
    message: _Inner | str | None = None


def _count(parent: Mapping[str, Any], *names: str) -> int | None:
    for name in names:
        if type(value := parent.get(name)) is int and 0 <= value < 1 << 40:
            return value
    return None


class StreamScanner:
    """Looks for usage in server-sent events cut at any byte, and parses only the lines that may hold it."""

    def __init__(self, usage: Usage) -> None:
        self.done = False  # it has seen OpenAI's end marker
        self.events = 0  # about one for each token
        self._usage = usage
        self._line = bytearray()

    def feed(self, chunk: bytes) -> None:
        end = chunk.rfind(b"\n") + 1
        if end:
            lines = bytes(self._line) + chunk[:end] if self._line else chunk[:end]
            self._line.clear()
            self.events += lines.count(b"data:")
            if USAGE_MARK in lines or b"[DONE]" in lines:
                self._read(lines)
        if len(self._line) < MAX_LINE_BYTES:
            self._line += chunk[end:]

    def _read(self, lines: bytes) -> None:
        for line in lines.split(b"\n"):
            if line.startswith(b"data:"):
                if USAGE_MARK in line:
                    self._usage.read(line[5:])
                self.done = self.done or line[5:].strip() == b"[DONE]"


class EventCutter:
    """Gives a stream back in whole events. It holds back no more than one unfinished event."""

    def __init__(self) -> None:
        self.overflowed = False  # an event was too long to hold
        self._unfinished = bytearray()

    def feed(self, chunk: bytes) -> bytes:
        """An empty chunk is the end."""
        held = self._unfinished
        if not held and chunk.endswith(b"\n\n"):
            return chunk
        start = max(0, len(held) - 2)
        held += chunk
        ends = [found + len(gap) for gap in (b"\n\n", b"\n\r\n") if (found := held.rfind(gap, start)) >= 0]
        end = max(ends, default=0) if chunk else len(held)
        if len(held) - end > MAX_LINE_BYTES:
            end, self.overflowed = len(held), True
        events = bytes(held[:end])
        del held[:end]
        return events
