"""Follows a trace's sessions through one run, simulated or live."""

from .trace import Trace

ABANDONED = "session_abandoned"


class Turns:
    """Says what the end of a request sets off. A client whose turn fails gives up: it has no reply to go on from."""

    def __init__(self, trace: Trace, speed: float) -> None:
        self._requests = trace.requests
        self._following = trace.next_turns()
        self._speed = speed

    def timed(self) -> list[tuple[int, float]]:
        """The index and the arrival of each request that waits for no reply, in order."""
        requests = enumerate(self._requests)
        return [(index, each.arrival_s / self._speed) for index, each in requests if each.delay_s is None]

    def after(self, index: int) -> tuple[int, float] | None:
        """The request that waits for this one's reply, and its pause."""
        following = self._following.get(index)
        if following is None:
            return None
        return following, (self._requests[following].delay_s or 0.0) / self._speed

    def abandoned_by(self, index: int) -> int:
        """How many requests are never sent if this one fails."""
        count = 0
        while index in self._following:
            index = self._following[index]
            count += 1
        return count
