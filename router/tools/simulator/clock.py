"""The simulator's virtual clock."""

import heapq
import itertools
from collections.abc import Callable


class Clock:
    """A discrete-event loop. Actions run in order of time, and then in the order in which they were scheduled."""

    def __init__(self) -> None:
        self.now_s = 0.0
        self._events: list[tuple[float, int, Callable[..., None], tuple[object, ...]]] = []
        self._order = itertools.count()

    def at(self, time_s: float, action: Callable[..., None], *arguments: object) -> None:
        heapq.heappush(self._events, (time_s, next(self._order), action, arguments))

    def after(self, delay_s: float, action: Callable[..., None], *arguments: object) -> None:
        self.at(self.now_s + delay_s, action, *arguments)

    def run(self, until: Callable[[], bool]) -> None:
        while not until():
            self.now_s, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
