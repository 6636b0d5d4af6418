"""The work on one worker: this router's own requests, its peers', and what the worker reports beyond those."""

from collections import Counter

from msgspec import Struct

from .index import leading
from .job import Chain

MARKS_PER_CACHE = 1024
OVERDUE_SHARE = 0.25  # of queued prefill, still counted when it should have ended by now


class Share(Struct, array_like=True):
    """One sender's part of a worker's load."""

    in_flight: int = 0
    context_tokens: int = 0
    kv_tokens: int = 0
    queued_s: float = 0.0


def remaining_s(queued_s: float, elapsed_s: float) -> float:
    return max(queued_s - elapsed_s, OVERDUE_SHARE * queued_s)


class OtherSenders:
    """The sum of the shares that others have told of."""

    def __init__(self) -> None:
        self.total = Share()
        self.at_s = 0.0
        self._shares: dict[str, tuple[Share, float]] = {}

    def in_flight_of(self, sender: str) -> int:
        return self._shares[sender][0].in_flight if sender in self._shares else 0

    def note(self, sender: str, share: Share | None, now_s: float) -> None:
        if share and share.in_flight:
            self._shares[sender] = share, now_s
        elif self._shares.pop(sender, None) is None:
            return
        total = self.total = Share()
        self.at_s = now_s
        for each, told_s in self._shares.values():
            total.in_flight += each.in_flight
            total.context_tokens += each.context_tokens
            total.kv_tokens += each.kv_tokens
            total.queued_s += remaining_s(each.queued_s, now_s - told_s)


class Footprint(Struct):
    """A request's KV: marks for the part that others may share, and the rest in tokens."""

    marks: list[int]
    mark_tokens: int
    private_tokens: int


class KvInUse:
    """The KV that requests in flight hold, counting a shared prefix once.

    It follows only every few blocks, about a thousand for a whole cache, so a long prompt costs little.
    """

    def __init__(self) -> None:
        self.tokens = 0
        self._marks: Counter[int] = Counter()

    @staticmethod
    def footprint(chains: list[Chain], block_size: int, capacity_tokens: int, output_tokens: int) -> Footprint:
        stride = max(1, capacity_tokens // block_size // MARKS_PER_CACHE)
        marks = chains[0].hashes[stride - 1 :: stride] if chains else []
        tokens = sum(chain.tokens + output_tokens + block_size // 2 for chain in chains)
        return Footprint(marks, stride * block_size, tokens - len(marks) * stride * block_size)

    def added_tokens(self, footprint: Footprint) -> int:
        shared = leading(footprint.marks, self._marks, 0, len(footprint.marks))
        return (len(footprint.marks) - shared) * footprint.mark_tokens + footprint.private_tokens

    def add(self, footprint: Footprint) -> None:
        before = len(self._marks)
        self._marks.update(footprint.marks)
        self.tokens += (len(self._marks) - before) * footprint.mark_tokens + footprint.private_tokens

    def remove(self, footprint: Footprint) -> None:
        marks, before = self._marks, len(self._marks)
        for mark in footprint.marks:
            if marks[mark] == 1:
                marks.pop(mark)
            else:
                marks[mark] -= 1
        self.tokens -= (before - len(marks)) * footprint.mark_tokens + footprint.private_tokens
