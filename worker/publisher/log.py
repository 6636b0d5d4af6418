"""A worker's feed as a state machine: what it holds, and its latest numbered changes. No I/O."""

from collections import deque
from collections.abc import Iterator
from itertools import islice

from msgspec import Struct

from ..protocol.feed import Announcement, Change, Coverage, Load, Moves, Snapshot, Status, Tier
from ..protocol.hashing import pack_hashes

CHANGE_BLOCKS = 4096  # the most blocks in one change, so that no write holds Redis for long
KEPT_CHANGES = 1024
SNAPSHOT_PAGE_BLOCKS = 4096


class Entry(Struct):
    """A change, with the sizes that the two sets have once it is applied."""

    change: Change
    blocks: int
    host_blocks: int


class FeedLog:
    """One epoch of a feed: the cached blocks by tier, and the last 1,024 changes, from which a reader can resume."""

    def __init__(self, worker: Announcement, epoch: str) -> None:
        self.worker = worker
        self.epoch = epoch
        self.seq = 0
        self.coverage = Coverage.EXACT
        self.problem: str | None = None
        self._device: set[int] = set()
        self._host: set[int] = set()
        self._entries: deque[Entry] = deque(maxlen=KEPT_CHANGES)

    def status(self, load: Load) -> Status:
        return Status(
            epoch=self.epoch, seq=self.seq, worker=self.worker, load=load, coverage=self.coverage, problem=self.problem
        )

    def record(self, moves: Moves, reset: bool = False) -> None:
        """Appends one change, or several if the moves exceed `CHANGE_BLOCKS`."""
        items = list(moves.items())
        for start in range(0, max(1, len(items)), CHANGE_BLOCKS):
            moved: dict[Tier | None, list[int]] = {Tier.DEVICE: [], Tier.HOST: [], None: []}
            for block_hash, tier in items[start : start + CHANGE_BLOCKS]:
                moved[tier].append(block_hash)
            self._append(moved[Tier.DEVICE], moved[Tier.HOST], moved[None], reset)

    def since(self, seq: int) -> list[Entry] | None:
        """The changes after `seq`, or None if they are no longer all kept."""
        count = self.seq - seq
        if not 0 <= count <= len(self._entries):
            return None
        return list(islice(reversed(self._entries), count))[::-1]

    def snapshot(self) -> Iterator[Snapshot]:
        """Pages of the state as it is now, whatever is recorded while they are read."""
        return _pages(self.epoch, self.seq, pack_hashes(self._device), pack_hashes(self._host))

    def _append(self, device: list[int], host: list[int], gone: list[int], reset: bool) -> None:
        self._device.difference_update(host, gone)
        self._host.difference_update(device, gone)
        self._device.update(device)
        self._host.update(host)
        self.seq += 1
        change = Change(
            epoch=self.epoch,
            seq=self.seq,
            device=pack_hashes(device),
            host=pack_hashes(host),
            gone=pack_hashes(gone),
            reset=reset,
        )
        self._entries.append(Entry(change, len(self._device) + len(self._host), len(self._host)))


def _pages(epoch: str, seq: int, device: bytes, host: bytes) -> Iterator[Snapshot]:
    page_bytes = SNAPSHOT_PAGE_BLOCKS * 8
    starts = range(0, max(1, len(device), len(host)), page_bytes)
    for start in starts:
        page = slice(start, start + page_bytes)
        yield Snapshot(
            epoch=epoch, seq=seq, device=device[page], host=host[page], first=start == 0, last=start == starts[-1]
        )
