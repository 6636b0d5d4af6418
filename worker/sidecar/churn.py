"""Evictions and thrash as the feed shows them: thrash is a block that is stored again after its eviction. No I/O."""

from collections import OrderedDict

from msgspec import Struct, field

from ..cache.history import CACHE_MULTIPLES
from ..protocol.thrash import ThrashWindow
from .block_map import Delta

MAX_REMEMBERED_BLOCKS = 1 << 15


class ChurnCounts(Struct):
    """Totals since the engine started. `recoverable_tokens` has one entry for each of `CACHE_MULTIPLES`."""

    evicted_blocks: int = 0
    recoverable_tokens: list[int] = field(default_factory=lambda: [0] * len(CACHE_MULTIPLES))


class Churn:
    """Remembers recently evicted hashes, and counts those that are stored again.

    A large cache is sampled by hash, one block in `one_in`, so that at most 32,768 hashes are remembered.
    """

    def __init__(self, counts: ChurnCounts | None = None) -> None:
        self.counts = counts or ChurnCounts()
        self.window = ThrashWindow()
        self._evicted_at: OrderedDict[int, int] = OrderedDict()  # the count of evictions when each block left

    def record(self, delta: Delta, block_size: int, cache_blocks: int, now_s: float) -> None:
        counts = self.counts
        evicted_at = self._evicted_at
        depths = [(multiple - 1) * cache_blocks for multiple in CACHE_MULTIPLES]
        one_in = 1 << int(depths[-1] // MAX_REMEMBERED_BLOCKS).bit_length()
        thrash_before = counts.recoverable_tokens[-1]
        # Arrivals first: the evictions that a request causes are not its own misses.
        for block_hash in filter(evicted_at.__contains__, delta.arrived):
            depth = counts.evicted_blocks - evicted_at.pop(block_hash)
            for index, limit in enumerate(depths):
                if depth < limit and not block_hash % one_in:
                    counts.recoverable_tokens[index] += one_in * block_size
        for count, block_hash in enumerate(delta.left, counts.evicted_blocks + 1):
            if not block_hash % one_in:
                evicted_at[block_hash] = count
        counts.evicted_blocks += len(delta.left)
        while len(evicted_at) > MAX_REMEMBERED_BLOCKS:
            evicted_at.popitem(last=False)
        if delta.arrived:
            thrash_tokens = counts.recoverable_tokens[-1] - thrash_before
            self.window.record(len(delta.arrived) * block_size, thrash_tokens, cache_blocks * block_size, now_s)

    def forget(self) -> None:
        """The cache was emptied, so no size of cache would have kept what it had evicted."""
        self._evicted_at.clear()
