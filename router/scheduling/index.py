"""The prefix index: the blocks that each worker's feed lists, and those that the fleet has evicted."""

from bisect import bisect_left
from collections.abc import Container, Sequence

from preshed.maps import PreshMap

from worker.protocol.feed import Change, FeedError
from worker.protocol.hashing import unpack_hashes

from .directory import Listing

HASH_BYTES = 8
MAX_EVICTED_HASHES = 1 << 20
PART_HASHES = 60_000  # a larger map would take too long to grow
ON_DEVICE = 1
ON_HOST = 2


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
    """The blocks in one worker's cache, each with its tier, as of change `seq` of its feed."""

    def __init__(self, epoch: str, seq: int) -> None:
        self.epoch = epoch
        self.seq = seq
        # A Python set would take twice the memory. The map's own length counts removed entries, hence `blocks`.
        self.tiers = PreshMap()
        self.blocks = 0
        self.host_blocks = 0
        self._listing: Listing | None = None

    def list_in(self, listing: Listing | None) -> None:
        """Keeps this listing up to date from now on, and empties any earlier one."""
        if self._listing:
            self._listing.remove(self.tiers.keys())
        if listing:
            listing.add(self.tiers.keys())
        self._listing = listing

    def place(self, device: bytes, host: bytes) -> None:
        """Notes packed hashes as reachable on the device, or only through the host."""
        tiers = self.tiers
        for packed, tier in ((device, ON_DEVICE), (host, ON_HOST)):
            if packed:
                hashes = unpack_hashes(packed)
                came_from = [0, 0, 0]  # how many were absent, on the device and on the host
                for block_hash in hashes:
                    came_from[tiers[block_hash] or 0] += 1
                    tiers[block_hash] = tier
                if self._listing:
                    self._listing.add(hashes)
                self.blocks += came_from[0]
                self.host_blocks -= came_from[ON_HOST]
                if tier == ON_HOST:
                    self.host_blocks += len(hashes)

    def apply(self, change: Change) -> bool:
        """False for a change that is late, repeated or from another epoch, which is ignored."""
        if change.epoch != self.epoch or change.seq <= self.seq:
            return False
        if change.seq != self.seq + 1:
            raise FeedGapError(f"change {change.seq} follows change {self.seq}")
        self.seq = change.seq
        self.place(change.device, change.host)
        if change.gone:
            gone = unpack_hashes(change.gone)
            old_tiers = list(map(self.tiers.pop, gone))
            if self._listing:
                self._listing.remove(gone)
            self.blocks -= len(old_tiers) - old_tiers.count(None)
            self.host_blocks -= old_tiers.count(ON_HOST)
        return True

    def device_blocks(self, hashes: Sequence[int], held: int) -> int:
        """How many of the `held` leading blocks are on the device: they come before any on the host."""
        return bisect_left(hashes, ON_HOST, 0, held, key=self.tiers.__getitem__)


class EvictedHashes:
    """The blocks that the fleet evicted lately, in two generations, so that forgetting costs nothing per block."""

    def __init__(self) -> None:
        self._newer = [PreshMap()]
        self._older: list[PreshMap] = []

    def __contains__(self, block_hash: object) -> bool:
        return any(part[block_hash] for part in self._newer + self._older)

    def __len__(self) -> int:
        return sum(map(len, self._newer + self._older))

    def add(self, hashes: Sequence[int], fleet_blocks: int) -> None:
        part = self._newer[-1]
        for block_hash in hashes:
            part[block_hash] = 1
        if sum(map(len, self._newer)) >= min(3 * fleet_blocks, MAX_EVICTED_HASHES // 2):
            self._older = self._newer
            self._newer = [PreshMap()]
        elif len(part) >= PART_HASHES:
            self._newer.append(PreshMap())
