"""Follows the text of a stream, and makes another worker's continuation of it look like the same reply."""

from os.path import commonprefix
from typing import Any

import msgspec

from worker.protocol.stream_events import DONE, sole_data, split_events

MAX_TEXT_CHARS = 4 << 20
_IDENTITY_FIELDS = ("id", "object", "created", "model")


class Transcript:
    """The text that a client has been sent. After `resume`, it rewrites events to continue the first worker's reply."""

    def __init__(self) -> None:
        self.plain = True  # false once the reply holds more than text, such as a tool call, and cannot be resumed
        self.finished = False  # the client has had the finish reason
        self._pieces: list[str] = []
        self._chars = 0
        self._identity: dict[str, Any] = {}  # the first event's `_IDENTITY_FIELDS`
        self._has_usage = False
        self._prompt_tokens: int | None = None  # the first worker's count, once another worker has taken over
        self._repeated = ""

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def resume(self, prompt_tokens: int, repeated: str) -> None:
        """`repeated` is white space that the template drops from the text's end, so the model may say it again."""
        self._prompt_tokens = prompt_tokens
        self._repeated = repeated

    def invalidate(self) -> None:
        """The client got something that was not read, so the stream cannot be resumed."""
        self.plain = False

    def edit(self, events: bytes) -> bytes:
        """Takes whole events, and returns them as the client should get them."""
        return b"".join(map(self._edit_event, split_events(events)))

    def ending(self, chat: bool, prompt_tokens: int, output_tokens: int, with_usage: bool) -> bytes:
        """The last events of a reply that broke after all of its text."""
        documents: list[dict[str, Any]] = []
        if not self.finished:
            no_text: dict[str, Any] = {"delta": {}} if chat else {"text": ""}
            documents.append({"choices": [{"index": 0, **no_text, "finish_reason": "length"}]})
        if with_usage and not self._has_usage:
            usage = {"prompt_tokens": prompt_tokens, "completion_tokens": output_tokens}
            documents.append({"choices": [], "usage": usage | {"total_tokens": prompt_tokens + output_tokens}})
        return b"".join(_event(self._identity | each) for each in documents) + b"data: [DONE]\n\n"

    def _edit_event(self, event: bytes) -> bytes:
        data = sole_data(event)
        if data is None:
            is_comment_or_blank = event.lstrip()[:1] in (b":", b"")
            if not is_comment_or_blank:
                self.plain = False
            return event
        if data in (b"", DONE):
            return event
        try:
            document = msgspec.json.decode(data, type=dict[str, Any])
            if self._prompt_tokens is not None:
                self._rewrite(document, self._prompt_tokens)
                event = _event(document)
            self._record(document)
        except (ValueError, RecursionError, TypeError, LookupError, AttributeError):
            self.plain = False
        return event

    def _record(self, document: dict[str, Any]) -> None:
        if not self._identity:
            self._identity = {name: document[name] for name in _IDENTITY_FIELDS if name in document}
        if document.get("usage") and not document["choices"]:
            self._has_usage = True
        for choice in document["choices"]:
            delta = choice.get("delta") or {}
            text = delta.get("content") or choice.get("text") or ""
            self._chars += len(text)
            has_more = any(value for name, value in delta.items() if name not in ("role", "content"))
            if type(text) is not str or has_more or choice.get("index") or self._chars > MAX_TEXT_CHARS:
                self.plain = False
            if choice.get("finish_reason"):
                self.finished = True
            if self.plain:
                self._pieces.append(text)

    def _rewrite(self, document: dict[str, Any], prompt_tokens: int) -> None:
        """Makes a later worker's event look like one of the first worker's."""
        for choice in document["choices"]:
            if "delta" in choice:
                self._drop_repeats(choice["delta"], "content")
            else:
                self._drop_repeats(choice, "text")
        document |= self._identity
        if usage := document.get("usage"):
            # The later worker counted the text that was already sent as part of its prompt.
            usage["completion_tokens"] += usage["prompt_tokens"] - prompt_tokens
            usage["prompt_tokens"] = prompt_tokens
            if details := usage.get("prompt_tokens_details"):
                details["cached_tokens"] = min(details.get("cached_tokens") or 0, prompt_tokens)
                details.pop("cached_tokens_details", None)

    def _drop_repeats(self, parent: dict[str, Any], text_field: str) -> None:
        """Removes the role and the white space that the client has had already."""
        if self._identity:
            parent.pop("role", None)
        text = parent.get(text_field) if self._repeated else None
        if text:
            repeated_chars = len(commonprefix([text, self._repeated]))  # noqa: RUF071 (texts, not paths)
            parent[text_field] = text[repeated_chars:]
            self._repeated = self._repeated[repeated_chars:] if repeated_chars == len(text) else ""


def _event(document: dict[str, Any]) -> bytes:
    return b"data: " + msgspec.json.encode(document) + b"\n\n"
