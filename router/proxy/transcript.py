"""Follows the text of a stream, and makes another worker's continuation of it look like the same reply."""

from os.path import commonprefix
from typing import Any

import msgspec

from worker.protocol.stream_events import EVENT, EventCutter

MAX_TEXT_CHARS = 4 << 20


class Transcript:
    """What a client has been sent. It passes on only whole events, so that a break leaves none half sent."""

    def __init__(self) -> None:
        self.plain = True  # false once the reply holds anything that its text could not stand for
        self.finished = False  # it has had its finish reason
        self._pieces: list[str] = []
        self._chars = 0
        self._label: dict[str, Any] = {}
        self._has_usage = False
        self._cutter = EventCutter()
        self._prompt_tokens: int | None = None  # the first worker's, once another has taken over
        self._repeated = ""

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def resume(self, prompt_tokens: int, repeated: str) -> None:
        """`repeated` is white space that the template drops from the text's end, so the model may say it again."""
        self._cutter, self._prompt_tokens, self._repeated = EventCutter(), prompt_tokens, repeated

    def feed(self, chunk: bytes) -> bytes:
        events = self._cutter.feed(chunk) if chunk else b""
        self.plain &= not self._cutter.overflowed
        return EVENT.sub(lambda event: self._read(event[0]), events)

    def rest(self) -> bytes:
        return self._cutter.feed(b"")

    def ending(self, chat: bool, prompt_tokens: int, output_tokens: int, with_usage: bool) -> bytes:
        """The last events of a reply that had all of its text."""
        choice = {"index": 0, "delta" if chat else "text": {} if chat else "", "finish_reason": "length"}
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": output_tokens}
        events: list[dict[str, Any]] = [] if self.finished else [{"choices": [choice]}]
        if with_usage and not self._has_usage:
            events.append({"choices": [], "usage": usage | {"total_tokens": prompt_tokens + output_tokens}})
        return b"".join(_event(self._label | each) for each in events) + b"data: [DONE]\n\n"

    def _read(self, event: bytes) -> bytes:
        data = event.strip()
        if data.startswith(b":") or not (data := data.removeprefix(b"data:").strip()) or data == b"[DONE]":
            return event
        try:
            document = msgspec.json.decode(data, type=dict[str, Any])
            if self._prompt_tokens is not None:
                self._disguise(document, self._prompt_tokens)
                event = _event(document)
            self._note(document)
        except (ValueError, RecursionError, TypeError, LookupError, AttributeError):
            self.plain = False
        return event

    def _note(self, document: dict[str, Any]) -> None:
        self._label = self._label or {k: document[k] for k in ("id", "object", "created", "model") if k in document}
        self._has_usage |= bool(document.get("usage")) and not document["choices"]
        for choice in document["choices"]:
            delta = choice.get("delta") or {}
            text = delta.get("content") or choice.get("text") or ""
            self._chars += len(text)
            others = any(value for name, value in delta.items() if name not in ("role", "content"))
            self.plain &= type(text) is str and not (others or choice.get("index") or self._chars > MAX_TEXT_CHARS)
            self.finished |= bool(choice.get("finish_reason"))
            if self.plain:
                self._pieces.append(text)

    def _disguise(self, document: dict[str, Any], prompt_tokens: int) -> None:
        """Makes a later worker's event one of the first worker's."""
        for choice in document["choices"]:
            holder, name = (choice["delta"], "content") if "delta" in choice else (choice, "text")
            if self._label:
                holder.pop("role", None)
            if self._repeated and (text := holder.get(name)):
                again = len(commonprefix([text, self._repeated]))  # noqa: RUF071 (texts, not paths)
                holder[name], self._repeated = text[again:], self._repeated[again:] if again == len(text) else ""
        document |= self._label
        if usage := document.get("usage"):
            usage["completion_tokens"] += usage["prompt_tokens"] - prompt_tokens
            usage["prompt_tokens"] = prompt_tokens
            if details := usage.get("prompt_tokens_details"):
                details["cached_tokens"] = min(details.get("cached_tokens") or 0, prompt_tokens)
                details.pop("cached_tokens_details", None)


def _event(document: dict[str, Any]) -> bytes:
    return b"data: " + msgspec.json.encode(document) + b"\n\n"
