"""The live feed: a `FeedLog` on the event loop, which its readers can wait on."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable

from ..protocol.feed import Announcement, Coverage, FeedPosition, Load, Message, Moves, Status
from .log import FeedLog

HEARTBEAT_S = 1.0
CHANGES_PER_BATCH = 64
GATHER_S = 0.025  # after sending, so that a busy worker's changes travel several at a time


class Feed:
    """Takes a cache's changes and load, and wakes the readers that send them on: HTTP streams and the Redis writer."""

    def __init__(self, worker: Announcement, load: Callable[[], Load]) -> None:
        self.log = FeedLog(worker, secrets.token_hex(8))
        self.closed = False
        self.revision = 0  # counts the changes to the status that readers should see at once
        self._load = load
        # For each status that a reader may still hold, whether it showed waiting requests.
        self._published_queue_states: set[bool] = set()
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()

    @property
    def worker(self) -> Announcement:
        """The worker as readers currently know it."""
        return self.log.worker

    def position(self) -> FeedPosition:
        return FeedPosition(self.worker.id, self.log.epoch, self.log.seq, self.worker.rank)

    def publish(self, moves: Moves, reset: bool) -> None:
        """Safe from any thread, and never blocks."""
        self._loop.call_soon_threadsafe(self.record, moves, reset)

    def record(self, moves: Moves, reset: bool) -> None:
        """As `publish`, on the event loop."""
        self.log.record(moves, reset)
        self._wake()

    def describe(self, worker: Announcement, coverage: Coverage, problem: str | None) -> None:
        """Updates what the status says of the worker, and sends it at once if that is a change."""
        log = self.log
        assert worker.block_size == log.worker.block_size, "a new block size needs a new epoch"
        if (worker, coverage, problem) != (log.worker, log.coverage, log.problem):
            log.worker = worker
            log.coverage = coverage
            log.problem = problem
            self._status_changed()

    def note_queue(self, waiting: bool) -> None:
        """Sends the status at once if the queue has become empty, or no longer is. Thread-safe, and never blocks."""
        outdated = not waiting
        if outdated in self._published_queue_states:
            self._published_queue_states.discard(outdated)
            self._loop.call_soon_threadsafe(self._status_changed)

    def renew(self, worker: Announcement) -> None:
        """Starts a new epoch, which holds nothing."""
        self.log = FeedLog(worker, secrets.token_hex(8))
        self._status_changed()

    def status(self) -> Status:
        load = self._load()
        self._published_queue_states.add(bool(load.waiting))
        return self.log.status(load)

    def close(self) -> None:
        self.closed = True
        self._changed.set()

    async def wait(self, seq: int, revision: int, timeout_s: float) -> None:
        """Returns once there is a change after `seq` or a status after `revision`, or the time is up."""
        if (self.log.seq, self.revision) == (seq, revision):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    await self._changed.wait()

    async def messages(self, epoch: str | None, seq: int) -> AsyncIterator[list[Message]]:
        """All that a reader at (`epoch`, `seq`) lacks, then changes as they come, with a status every second."""
        status_due_s = 0.0
        revision = self.revision
        while not self.closed:
            log = self.log
            if epoch != log.epoch:
                epoch = log.epoch
                seq = -1
            if self._loop.time() >= status_due_s or revision != self.revision:
                status_due_s = self._loop.time() + HEARTBEAT_S
                revision = self.revision
                yield [self.status()]
            entries = log.since(seq)
            if entries is None:
                for page in log.snapshot():
                    seq = page.seq
                    yield [page]
            elif entries:
                batch = entries[:CHANGES_PER_BATCH]
                seq = batch[-1].change.seq
                yield [entry.change for entry in batch]
                await asyncio.sleep(GATHER_S if len(entries) < CHANGES_PER_BATCH else 0)
            await self.wait(seq, revision, status_due_s - self._loop.time())

    def _status_changed(self) -> None:
        self.revision += 1
        self._wake()

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
