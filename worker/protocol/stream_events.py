"""The one parser of server-sent events, and the token counts that a reply reports. Nothing here can fail a request.

`EventCutter` cuts a stream at event boundaries. Everything else takes whole events, so a stream is cut only once.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from msgspec import Struct

MAX_EVENT_BYTES = 4 << 20
DONE = b"[DONE]"  # the data of the last event of an OpenAI stream
USAGE_MARK = b'_tokens"'  # an event without these bytes has no token counts, and need not be parsed
EVENT_ENDS = (b"\n\n", b"\n\r\n")

TAIL_BYTES = 4096
_USAGE_MEMBER = re.compile(rb'(?<!\\)"usage": ?\{(?:[^{}]|\{[^{}]*\})*\}')
_DATA = b"data:"
_NAME = b"event:"
_EVENT = re.compile(rb"[\r\n]+|.+?(?:\n\r?\n|\Z)", re.DOTALL)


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
        usage = usage or carrier.meta_info
        if usage:
            self.take(usage)

    def take(self, usage: Mapping[str, Any]) -> None:
        """Takes the counts in a reply's `usage` member."""
        prompt_tokens = _count(usage, "prompt_tokens", "input_tokens")
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        cached_tokens = _count(details if isinstance(details, dict) else usage, "cached_tokens")
        read_tokens = _count(usage, "cache_read_input_tokens")
        if read_tokens is not None and cached_tokens is None:
            cached_tokens = read_tokens  # Anthropic's `input_tokens` leaves out what was read or written
            if prompt_tokens is not None:
                prompt_tokens += read_tokens + (_count(usage, "cache_creation_input_tokens") or 0)
        self.prompt_tokens = prompt_tokens or self.prompt_tokens
        if cached_tokens is not None:
            self.cached_tokens = cached_tokens
        self.output_tokens = _count(usage, "completion_tokens", "output_tokens") or self.output_tokens


class _Inner(Struct):
    usage: dict[str, Any] | None = None


class _Carrier(_Inner):
    """The Responses API nests `usage` in `response`, and Anthropic's first event nests it in `message`."""

    response: _Inner | str | None = None
    message: _Inner | str | None = None
    meta_info: dict[str, Any] | None = None  # has the counts on SGLang's /generate


def _count(parent: Mapping[str, Any], *names: str) -> int | None:
    for name in names:
        value = parent.get(name)
        if type(value) is int and 0 <= value < 1 << 40:
            return value
    return None


class ReplyTail:
    """The end of a JSON reply that is too large to keep, such as a batch of embeddings. Its usage is there."""

    def __init__(self) -> None:
        self._tail = b""

    def note(self, chunk: bytes) -> bytes:
        self._tail = (self._tail + chunk[-TAIL_BYTES:])[-TAIL_BYTES:]
        return chunk

    def read_usage(self, usage: Usage) -> None:
        for found in _USAGE_MEMBER.findall(self._tail)[-1:]:
            usage.read(b"{" + found + b"}")


class EventCutter:
    """Turns chunks that end at any byte into runs of whole events. It buffers at most one unfinished event."""

    def __init__(self) -> None:
        self.overflowed = False  # an event was over MAX_EVENT_BYTES, and was returned in pieces
        self._unfinished = bytearray()

    @property
    def is_inside_data(self) -> bool:
        """Whether the unfinished event is more than a comment."""
        return self._unfinished.startswith((_DATA, _NAME)) or (self.overflowed and bool(self._unfinished))

    def feed(self, chunk: bytes) -> bytes:
        """Returns the events that `chunk` completes, byte for byte."""
        buffer = self._unfinished
        if chunk.endswith(EVENT_ENDS):
            if buffer:
                chunk = b"".join((buffer, chunk))
                buffer.clear()
            return chunk  # the usual case: an engine writes whole events, so nothing is copied
        start = len(buffer)
        buffer += chunk
        end = buffer.rfind(b"\n", start) + 1
        while end and not buffer.endswith(EVENT_ENDS, 0, end):  # back to the last newline that ends a blank line
            end = buffer.rfind(b"\n", start, end - 1) + 1
        if len(buffer) - end > MAX_EVENT_BYTES:
            self.overflowed = True
            end = len(buffer)
        if not end:
            return b""
        events = bytes(buffer[:end])
        del buffer[:end]
        return events

    def finish(self) -> bytes:
        """Returns the unfinished event, once the stream has ended."""
        rest = bytes(self._unfinished)
        self._unfinished.clear()
        return rest


def split_events(events: bytes) -> list[bytes]:
    """Each event with its blank line. Spare blank lines are items of their own, so the items add up to `events`."""
    return _EVENT.findall(events)


def data_lines(events: bytes) -> Iterator[bytes]:
    """The value of each complete, non-empty `data:` line. An engine writes one JSON document on each."""
    for line in events.split(b"\n")[:-1]:
        if data := sole_data(line):
            yield data


def sole_data(event: bytes) -> bytes | None:
    """The data of an event that is a single `data:` line, as OpenAI's are. None for any other event."""
    line = event.strip()
    if line.startswith(_DATA) and line.find(b"\n") < 0:
        return line[len(_DATA) :].lstrip()
    return None


def name_and_data(event: bytes) -> tuple[str, bytes]:
    """The `event:` field of one event, and its `data:` lines joined."""
    if data := sole_data(event):
        return "", data
    lines = event.splitlines()
    names = [line[len(_NAME) :].strip() for line in lines if line.startswith(_NAME)]
    data = b"\n".join(line[len(_DATA) :].strip() for line in lines if line.startswith(_DATA))
    return names[-1].decode(errors="replace") if names else "", data
