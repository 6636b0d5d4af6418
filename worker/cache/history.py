"""The hashes of evicted blocks, and how large a cache would still hold each."""

from collections import OrderedDict
from itertools import pairwise

from .idle_interval import IdleInterval

CACHE_MULTIPLES = (1.5, 2.0, 4.0)


class EvictionHistory:
    """A ghost list: continues the eviction order through one imaginary tier for each of `CACHE_MULTIPLES`.

    It holds at most three times as many hashes as the cache holds blocks.
    """

    def __init__(self, capacity_blocks: int) -> None:
        self.evicted_blocks = 0
        bounds = [round(multiple * capacity_blocks) for multiple in (1, *CACHE_MULTIPLES)]
        self._tiers = [(OrderedDict[int, IdleInterval](), high - low) for low, high in pairwise(bounds)]

    def __len__(self) -> int:
        return sum(len(hashes) for hashes, _ in self._tiers)

    def add(self, block_hash: int, interval: IdleInterval) -> IdleInterval | None:
        """Returns the idle interval of the block that is forgotten to make room, if one is."""
        self.evicted_blocks += 1
        for hashes, size in self._tiers:
            hashes[block_hash] = interval
            if len(hashes) <= size:
                return None
            block_hash, interval = hashes.popitem(last=False)
        return interval

    def forget(self, block_hash: int) -> IdleInterval | None:
        """The block is cached again. Returns its last idle interval, if that is remembered."""
        for hashes, _ in self._tiers:
            if block_hash in hashes:
                return hashes.pop(block_hash)
        return None

    def clear(self) -> None:
        for hashes, _ in self._tiers:
            hashes.clear()

    def recoverable_blocks(self, missed: list[int]) -> list[int]:
        """For each of `CACHE_MULTIPLES`, how many of the leading `missed` blocks a cache of that size would hold."""
        counts = []
        count = 0
        for depth in range(1, len(self._tiers) + 1):
            within = [hashes for hashes, _ in self._tiers[:depth]]
            while count < len(missed) and any(missed[count] in hashes for hashes in within):
                count += 1
            counts.append(count)
        return counts
