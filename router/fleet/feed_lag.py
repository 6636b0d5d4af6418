"""How far an index is behind its feed, in seconds. No I/O, and no clock."""

from collections import deque

from ..scheduling.index import BlockIndex

MAX_LAG_S = 3.0
KEPT_SIGHTINGS = 64


class FeedLag:
    """The time since the router first heard of a change that the index still lacks. It needs no worker's clock."""

    def __init__(self) -> None:
        self._epoch: str | None = None
        self._sightings: deque[tuple[int, float]] = deque()  # rising change numbers, each with when it was heard of
        self._now_s = 0.0

    def note_head(self, epoch: str, seq: int, now_s: float) -> None:
        """A health check, a lease or a status says that the feed has got to `seq`."""
        sightings = self._sightings
        if epoch != self._epoch:
            self._epoch = epoch
            sightings.clear()
        if sightings and seq <= sightings[-1][0]:
            return
        if len(sightings) == KEPT_SIGHTINGS:  # the last one stands for both, which can only overstate the lag
            _, now_s = sightings.pop()
        sightings.append((seq, now_s))

    def advance(self, now_s: float) -> None:
        self._now_s = now_s

    def seconds(self, index: BlockIndex | None) -> float | None:
        """As of the last `advance`. None without an index of the feed's epoch."""
        if index is None or index.epoch != self._epoch:
            return None
        while self._sightings and self._sightings[0][0] <= index.seq:
            self._sightings.popleft()
        return max(0.0, self._now_s - self._sightings[0][1]) if self._sightings else 0.0
