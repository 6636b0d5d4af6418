"""What the router believes a worker holds: from its feed, or from what was sent to it."""

from collections import OrderedDict
from collections.abc import Container, Sequence
from itertools import islice

from worker.protocol.feed import Change, FeedError
from worker.protocol.hashing import unpack_hashes

MAX_EVICTED_HASHES = 1 << 20


def leading(hashes: Sequence[int], held: Container[int], start: int, end: int) -> int:
    """Where the run of held hashes from `start` ends. Bisects, since a block is held only if its parent is."""
    if start >= end or hashes[start] not in held:
        return start
    start += 1
    while start < end:
        middle = (start + end) // 2
        if hashes[middle] in held:
            start = middle + 1
        else:
            end = middle
    return start


class FeedGapError(FeedError):
    """Changes were lost, so the index must be loaded again."""


class BlockIndex:
    """A copy of one worker's two sets, as of change `seq`."""

    def __init__(self, epoch: str, seq: int) -> None:
        self.epoch = epoch
        self.seq = seq
        self.blocks: set[int] = set()
        self.host: set[int] = set()

    def place(self, device: bytes, host: bytes) -> None:
        """Notes packed hashes as reachable on the device, or only through the host."""
        on_device, on_host = unpack_hashes(device), unpack_hashes(host)
        self.blocks.update(on_device, on_host)
        if self.host:
            self.host.difference_update(on_device)
        self.host.update(on_host)

    def apply(self, change: Change) -> bool:
        """False for a change that is late, repeated or from another epoch, which is ignored."""
        if change.epoch != self.epoch or change.seq <= self.seq:
            return False
        if change.seq != self.seq + 1:
            raise FeedGapError(f"change {change.seq} follows change {self.seq}")
        self.seq = change.seq
        self.place(change.device, change.host)
        gone = unpack_hashes(change.gone)
        self.blocks.difference_update(gone)
        if self.host:
            self.host.difference_update(gone)
        return True

    def device_blocks(self, hashes: Sequence[int], held: int) -> int:
        """How many of the `held` leading blocks are on the device: they come before any on the host."""
        low = 0 if self.host else held
        while low < held:
            middle = (low + held) // 2
            if hashes[middle] in self.host:
                held = middle
            else:
                low = middle + 1
        return low


class SentIndex:
    """Stands in for a missing feed: the blocks sent to a worker, forgotten as an LRU cache would forget them."""

    def __init__(self) -> None:
        self.blocks: OrderedDict[int, None] = OrderedDict()

    def add(self, hashes: list[int], capacity_blocks: int) -> None:
        for block_hash in islice(reversed(hashes), max(0, len(hashes) - capacity_blocks), None):
            self.blocks[block_hash] = None
            self.blocks.move_to_end(block_hash)
        while len(self.blocks) > capacity_blocks:
            self.blocks.popitem(last=False)


class EvictedHashes:
    """The blocks that the fleet evicted lately, in two generations, so that forgetting costs nothing per block."""

    def __init__(self) -> None:
        self._newer: set[int] = set()
        self._older: set[int] = set()

    def __contains__(self, block_hash: object) -> bool:
        return block_hash in self._newer or block_hash in self._older

    def __len__(self) -> int:
        return len(self._newer) + len(self._older)

    def add(self, hashes: Sequence[int], fleet_blocks: int) -> None:
        self._newer.update(hashes)
        if len(self._newer) >= min(3 * fleet_blocks, MAX_EVICTED_HASHES // 2):
            self._older, self._newer = self._newer, set()
