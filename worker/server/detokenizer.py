"""Turns generated tokens into text that is safe to stream."""

import codecs
from collections.abc import Sequence

from ..rendering.tokenizer import Tokenizer


class Detokenizer:
    """One reply's text. The work for a token does not grow with the reply.

    `prompt_tail` is the prompt's last few tokens. They decide whether the reply keeps a leading space, and may
    begin a character that the reply ends. Stop strings are looked for in the reply only.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_tail: Sequence[int] = (),
        stop: Sequence[str] = (),
        skip_special_tokens: bool = True,
    ) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._stops = [text for text in stop if text]
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._at_start = True
        self._held = ""
        self.stopped = False
        self.stop_string: str | None = None  # the one that stopped it
        for token in prompt_tail:
            self._decode(token)

    @property
    def held_chars(self) -> int:
        return len(self._held)

    def keep(self, *tokens: int | None) -> None:
        """Spells these tokens out even if they are special."""
        self._skipped = self._skipped.difference(tokens)

    def push(self, token: int, may_stop: bool = True) -> str:
        """The text that can be sent now: whole characters, and none that may turn out to begin a stop string."""
        if self.stopped:
            return ""
        text = self._held + self._decode(token)
        if not self._stops:
            return text
        # The stop string that ends first wins, so that the result does not depend on where tokens end.
        found = []
        for stop in self._stops:
            start = text.find(stop, max(0, len(self._held) - len(stop) + 1))
            if start >= 0 and may_stop:
                found.append((start + len(stop), start))
        if found:
            self.stopped = True
            self._held = ""
            end, start = min(found)
            self.stop_string = text[start:end]
            return text[:start]
        safe_chars = self._safe_chars(text)
        self._held = text[safe_chars:]
        return text[:safe_chars]

    def flush(self) -> str:
        """The text still held when the reply ends. A character that was cut short is dropped."""
        held = self._held
        self._held = ""
        return held

    def _decode(self, token: int) -> str:
        if token in self._skipped or not self._tokenizer.has_token(token):
            return ""
        piece = self._tokenizer.token_bytes(token, first=self._at_start)
        self._at_start = False
        return self._utf8.decode(piece)

    def _safe_chars(self, text: str) -> int:
        for start in range(len(text)):
            rest = text[start:]
            if any(stop.startswith(rest) for stop in self._stops):
                return start
        return len(text)
