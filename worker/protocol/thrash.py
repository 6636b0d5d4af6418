"""The one definition of "thrashing", for a worker and for a fleet."""

from collections import deque

THRASH_SHARE = 0.1
WINDOW_S = 300.0
WINDOW_CACHES = 2
WINDOW_REQUESTS = 10_000


class ThrashWindow:
    """Says whether a cache is thrashing: over 10% of recent prompt tokens missed on blocks that had been evicted.

    Recent means the last five minutes, or as many prompt tokens as two caches hold if that is less.
    """

    def __init__(self) -> None:
        self._requests: deque[tuple[float, int, int]] = deque()  # time, prompt tokens, thrash tokens
        self._prompt_tokens = 0
        self._thrash_tokens = 0

    def record(self, prompt_tokens: int, thrash_tokens: int, capacity_tokens: int, now_s: float) -> None:
        self._requests.append((now_s, prompt_tokens, thrash_tokens))
        self._prompt_tokens += prompt_tokens
        self._thrash_tokens += thrash_tokens
        while self._is_overfull(capacity_tokens):
            self._forget_oldest()

    def thrashing(self, now_s: float) -> bool:
        while self._requests and self._requests[0][0] < now_s - WINDOW_S:
            self._forget_oldest()
        return self._thrash_tokens > THRASH_SHARE * self._prompt_tokens

    def _is_overfull(self, capacity_tokens: int) -> bool:
        if len(self._requests) > WINDOW_REQUESTS:
            return True
        if not capacity_tokens:
            return False
        _, oldest_tokens, _ = self._requests[0]
        return self._prompt_tokens - oldest_tokens >= WINDOW_CACHES * capacity_tokens

    def _forget_oldest(self) -> None:
        _, prompt_tokens, thrash_tokens = self._requests.popleft()
        self._prompt_tokens -= prompt_tokens
        self._thrash_tokens -= thrash_tokens
