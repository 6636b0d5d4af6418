"""The order in which waiting requests are admitted: preempted ones first, then short prefills before long ones.

The queue is ordered by arrival time plus a delay that grows with a request's uncached tokens: 0 s for a full hit, 5 s
for eight steps of prefill, and always under 10 s. So no request is passed by one that arrived 10 s after it.
"""

import math
from bisect import insort
from collections.abc import Iterator

from .request import Request

MAX_DELAY_S = 10.0
HALF_DELAY_STEPS = 8  # a prefill of this many steps gets half of `MAX_DELAY_S`


class WaitingQueue:
    """The requests that have no KV slots yet, or have lost theirs to preemption, in admission order."""

    def __init__(self, step_tokens: int) -> None:
        self._half_delay_tokens = HALF_DELAY_STEPS * step_tokens
        self._entries: list[tuple[float, Request, float]] = []  # its place, and its uncached tokens when it came

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Request]:
        return (request for _, request, _ in self._entries)

    @property
    def first(self) -> Request:
        return self._entries[0][1]

    def short_ones(self, most_tokens: int) -> list[Request]:
        """Those that came with so few uncached tokens. None while a preempted request waits for room."""
        if self._entries and self._entries[0][0] == -math.inf:
            return []
        return [request for _, request, tokens in self._entries if tokens <= most_tokens]

    def add(self, request: Request, uncached_tokens: int) -> None:
        delay_s = MAX_DELAY_S * uncached_tokens / (uncached_tokens + self._half_delay_tokens)
        entry: tuple[float, Request, float] = request.arrival_s + delay_s, request, uncached_tokens
        if request.pin and request.pin.named:  # of two pins with one name, the later must be activated last
            entry = request.arrival_s, request, math.inf
        insort(self._entries, entry, key=lambda each: each[0])

    def add_preempted(self, request: Request) -> None:
        self._entries.insert(0, (-math.inf, request, math.inf))

    def remove(self, request: Request) -> None:
        del self._entries[next(index for index, waiting in enumerate(self) if waiting is request)]
