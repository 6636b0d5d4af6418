"""The KV that requests in flight hold on one worker, counting a shared prefix once.

It follows only every few blocks, called marks, so a long prompt costs little to count and to tell peers of.
"""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from .index import leading
from .job import Chain

MARKS_PER_CACHE = 256


class Footprint(Struct):
    """Marks for the part that others may share, and the rest in tokens."""

    marks: Sequence[int]
    private_tokens: int


def mark_blocks(block_size: int, capacity_tokens: int) -> int:
    return max(1, capacity_tokens // block_size // MARKS_PER_CACHE)


def footprint(chains: list[Chain], block_size: int, capacity_tokens: int, output_tokens: int) -> Footprint:
    stride = mark_blocks(block_size, capacity_tokens)
    marks = chains[0].hashes[stride - 1 :: stride] if chains and capacity_tokens else []
    tokens = sum(chain.tokens + output_tokens + block_size // 2 for chain in chains)
    return Footprint(marks, tokens - len(marks) * stride * block_size)


class KvInUse:
    def __init__(self) -> None:
        self.marks: Counter[int] = Counter()
        self.private_tokens = 0

    def new_marks(self, footprint: Footprint) -> int:
        return len(footprint.marks) - leading(footprint.marks, self.marks, 0, len(footprint.marks))

    def add(self, footprint: Footprint) -> None:
        self.marks.update(footprint.marks)
        self.private_tokens += footprint.private_tokens

    def remove(self, footprint: Footprint) -> None:
        marks = self.marks
        for mark in footprint.marks:
            if marks[mark] == 1:
                marks.pop(mark)
            else:
                marks[mark] -= 1
        self.private_tokens -= footprint.private_tokens
