"""Keeps an index in step with a feed: snapshots, gaps and resuming. It does no I/O and has no clock.

A feed is a run of numbered changes within an epoch. The rules are the same wherever it is read from:

- Resume. An index of the feed's epoch goes on from its own number, whichever source brought it there.
- Snapshot. Any other index is replaced. The new one is built aside, and installed only once it is whole.
- Gap. A change that skips a number, or one that the source announced and never delivered, raises `FeedGapError`.
  Nothing after a gap is applied, so the index stays true as of its number, and another source can resume it.
"""

from typing import NamedTuple, Protocol

from worker.protocol.feed import Change, Snapshot, Status

from ...scheduling.index import BlockIndex, FeedGapError


class ResumePoint(NamedTuple):
    """The last change that an index has."""

    epoch: str
    seq: int


class SnapshotTotals(NamedTuple):
    """What a snapshot must add up to, if it was read while the cache changed."""

    seq: int
    blocks: int
    host_blocks: int


class IndexOwner(Protocol):
    """Holds the live index, and is told what the feed does to it. It may drop the index at any time."""

    @property
    def index(self) -> BlockIndex | None: ...

    def note_status(self, status: Status) -> None: ...

    def install(self, index: BlockIndex) -> None: ...

    def apply(self, change: Change) -> None:
        """Raises `FeedGapError` if the change skips a number."""

    def note_following(self) -> None:
        """The index is following the feed."""


class FeedSync:
    """The state of one reading of one feed. A source calls `start`, and then reports what it reads.

    A source that has the messages in one ordered stream passes each to `receive`. One that must fetch them calls
    the steps that `receive` is made of.
    """

    def __init__(self, owner: IndexOwner) -> None:
        self._owner = owner
        self._index: BlockIndex | None = None  # the live index that this reading follows
        self._snapshot: BlockIndex | None = None  # the one that it is building
        self._announced_seq = 0  # the source has said that it has the changes up to this one

    def start(self, epoch: str | None = None) -> ResumePoint | None:
        """Where to read from, or None if it takes a snapshot. `epoch` is the feed's, if the source knows it."""
        self._index = self._owner.index
        if self._index is None or epoch not in (None, self._index.epoch):
            return None
        return ResumePoint(self._index.epoch, self._index.seq)

    @property
    def seq(self) -> int:
        """The number of the last change in the snapshot, while there is one, or else in the index."""
        index = self._snapshot or self._index
        return index.seq if index else 0

    @property
    def is_behind(self) -> bool:
        return self.seq < self._announced_seq

    @property
    def is_loading(self) -> bool:
        return self._snapshot is not None

    @property
    def is_superseded(self) -> bool:
        """Whether the owner has dropped the index, as it does when a health check shows a restart."""
        return self._owner.index is not self._index

    def receive(self, message: Status | Snapshot | Change | None) -> None:
        """Takes the next message of a stream. None is one of a type that this release does not know.

        A worker follows a status at once with the changes that it announces. So a second status in a row, while
        the index is still behind the first, shows a gap even if no later change ever comes.
        """
        if isinstance(message, Status):
            self.note_status(message)
            if self._index and self._index.epoch == message.epoch:
                self.confirm()
                self.expect(message.seq)
                return
        self._announced_seq = 0
        if isinstance(message, Snapshot):
            if message.first or not self.is_loading:
                self.begin_snapshot(message.epoch, message.seq)
            self.add_page(message.device, message.host)
            if message.last:
                self.finish_snapshot()
        elif isinstance(message, Change) and not self.is_superseded:
            self.apply(message)

    def note_status(self, status: Status) -> None:
        self._owner.note_status(status)

    def expect(self, seq: int) -> None:
        """The source has the changes up to `seq`."""
        self._announced_seq = seq

    def apply(self, change: Change) -> None:
        if self._index is None or self.is_superseded or change.epoch != self._index.epoch:
            raise FeedGapError("the worker has restarted")
        self._owner.apply(change)

    def confirm(self) -> None:
        """The source has delivered all that it will of the changes that it announced."""
        self._require_announced()
        self._owner.note_following()

    def begin_snapshot(self, epoch: str, seq: int) -> None:
        self._snapshot = BlockIndex(epoch, seq)

    def add_page(self, device: bytes, host: bytes) -> None:
        assert self._snapshot is not None
        self._snapshot.place(device, host)

    def replay(self, change: Change) -> None:
        """Applies to the snapshot a change that was made while its pages were read."""
        assert self._snapshot is not None
        self._snapshot.apply(change)

    def finish_snapshot(self, totals: SnapshotTotals | None = None) -> None:
        snapshot = self._snapshot
        assert snapshot is not None
        self._require_announced()
        if totals and totals != (snapshot.seq, snapshot.blocks, snapshot.host_blocks):
            raise FeedGapError("the snapshot was replaced while it was read")
        self._index = snapshot
        self._snapshot = None
        self._owner.install(snapshot)
        self._owner.note_following()

    def _require_announced(self) -> None:
        if self.is_behind:
            raise FeedGapError(f"the changes after {self.seq} did not come")
