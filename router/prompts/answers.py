"""A cache of engines' answers to `/tokenize`, keyed by a digest of the prompt. It keeps no text."""

from collections import OrderedDict

KEPT_BYTES = 64 << 20
ENTRY_BYTES = 250
FRESH_S = 60.0  # a template may print the date, so an old answer is only a good guess


class Answers:
    """Packed token ids by key. The oldest are dropped beyond `KEPT_BYTES`."""

    def __init__(self) -> None:
        self._by_key: OrderedDict[bytes, tuple[bytes, float]] = OrderedDict()
        self._used_bytes = 0

    def fresh(self, key: bytes, now_s: float) -> bytes | None:
        tokens, answered_s = self._by_key.get(key, (None, now_s))
        return tokens if now_s - answered_s < FRESH_S else None

    def longest_prefix(self, keys: list[bytes]) -> bytes | None:
        """The tokens of the conversation's latest turn that was answered."""
        return next((self._by_key[key][0] for key in reversed(keys) if key in self._by_key), None)

    def remember(self, key: bytes, tokens: bytes, now_s: float) -> None:
        self._forget(key)
        self._by_key[key] = tokens, now_s
        self._used_bytes += len(tokens) + ENTRY_BYTES
        while self._used_bytes > KEPT_BYTES:
            self._forget(next(iter(self._by_key)))

    def _forget(self, key: bytes) -> None:
        if entry := self._by_key.pop(key, None):
            self._used_bytes -= len(entry[0]) + ENTRY_BYTES
