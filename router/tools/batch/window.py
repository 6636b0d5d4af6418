"""How many of a batch's requests to keep in flight. Pure."""

import math

FIRST_REQUESTS = 16
MAX_BYTES = 256 << 20
HELD_S = 1.0
SLOW_S, SLOW_RATIO = 30.0, 4.0


class Window:
    """It grows by one with each reply, until requests wait at the router. The fleet then has all that it can start.

    The router holds nothing for engines whose capacity it does not know, so a far longer latency counts as waiting too.
    """

    def __init__(self, most_requests: int) -> None:
        self.size = min(FIRST_REQUESTS, most_requests)
        self.requests = 0
        self._most_requests = most_requests
        self._bytes = 0
        self._lowest_s = math.inf
        self._halved_s = -math.inf

    @property
    def has_room(self) -> bool:
        return self.requests < self.size and self._bytes < MAX_BYTES

    def count(self, requests: int, body_bytes: int) -> None:
        self.requests += requests
        self._bytes += requests * body_bytes

    def note_reply(self, latency_s: float, held_s: float) -> None:
        self._lowest_s = min(self._lowest_s, latency_s)
        has_waited = held_s > max(HELD_S, latency_s / 4) or latency_s > max(SLOW_S, SLOW_RATIO * self._lowest_s)
        self.size = max(1, min(self.size + (-1 if has_waited else 1), self._most_requests))

    def note_refusal(self, sent_s: float, now_s: float) -> None:
        """Requests that were in flight together say no more than one does."""
        if sent_s > self._halved_s:
            self._halved_s = now_s
            self.size = max(1, self.size // 2)
