"""The order in which waiting requests are admitted: the preempted first, then cheap prefills before dear ones.

A request's place is fixed when it arrives, as its arrival time plus a delay that grows with its uncached tokens.
The delay has a bound, so only a bounded stretch of later arrivals can pass it.
"""

import math
from bisect import insort
from collections.abc import Iterator

from .request import Request

MAX_DELAY_S = 10.0
HALF_DELAY_STEPS = 8  # a prefill of this many steps gets half of the most


class WaitingQueue:
    def __init__(self, step_tokens: int) -> None:
        self._half_delay_tokens = HALF_DELAY_STEPS * step_tokens
        self._entries: list[tuple[float, Request]] = []

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Request]:
        return (request for _, request in self._entries)

    @property
    def first(self) -> Request:
        return self._entries[0][1]

    def add(self, request: Request, uncached_tokens: int) -> None:
        delay_s = MAX_DELAY_S * uncached_tokens / (uncached_tokens + self._half_delay_tokens)
        if request.pin and request.pin.named:  # of two pins with one name, the later must take hold last
            delay_s = 0.0
        insort(self._entries, (request.arrival_s + delay_s, request), key=lambda entry: entry[0])

    def add_preempted(self, request: Request) -> None:
        self._entries.insert(0, (-math.inf, request))

    def remove(self, request: Request) -> None:
        del self._entries[next(index for index, waiting in enumerate(self) if waiting is request)]
