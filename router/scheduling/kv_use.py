"""The KV that requests in flight hold on one worker, counting a shared prefix once.

It follows only every few blocks, called marks, so a long prompt costs little to count and to tell peers of.
"""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from .index import leading
from .request import Chain

MARKS_PER_CACHE = 256


class KvReservation(Struct):
    """Marks for the part that others may share, and the rest in tokens."""

    marks: Sequence[int]
    private_tokens: int


def mark_blocks(block_size: int, capacity_tokens: int) -> int:
    return max(1, capacity_tokens // block_size // MARKS_PER_CACHE)


def reservation(chains: list[Chain], block_size: int, capacity_tokens: int, output_tokens: int) -> KvReservation:
    stride = mark_blocks(block_size, capacity_tokens)
    marks = chains[0].hashes[stride - 1 :: stride] if chains and capacity_tokens else []
    tokens = sum(chain.tokens + output_tokens + block_size // 2 for chain in chains)
    return KvReservation(marks, tokens - len(marks) * stride * block_size)


class KvInUse:
    def __init__(self) -> None:
        self.marks: Counter[int] = Counter()
        self.private_tokens = 0

    def new_marks(self, reservation: KvReservation) -> int:
        return len(reservation.marks) - leading(reservation.marks, self.marks, 0, len(reservation.marks))

    def add(self, reservation: KvReservation) -> None:
        self.marks.update(reservation.marks)
        self.private_tokens += reservation.private_tokens

    def remove(self, reservation: KvReservation) -> None:
        marks = self.marks
        for mark in reservation.marks:
            if marks[mark] == 1:
                marks.pop(mark)
            else:
                marks[mark] -= 1
        self.private_tokens -= reservation.private_tokens
