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
    def __init__(self, worker: Announcement, load: Callable[[], Load]) -> None:
        self.log = FeedLog(worker, secrets.token_hex(8))
        self.closed = False
        self.revision = 0  # counts the changes to the status that readers should see at once
        self._load = load
        self._queues_shown: set[bool] = set()  # whether requests waited, in the statuses that readers may still hold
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
        log = self.log
        assert worker.block_size == log.worker.block_size, "a new block size needs a new epoch"
        if (worker, coverage, problem) != (log.worker, log.coverage, log.problem):
            log.worker, log.coverage, log.problem = worker, coverage, problem
            self._revise()

    def note_queue(self, waiting: bool) -> None:
        """Sends the status at once if a reader was told otherwise. Safe from any thread, and never blocks."""
        if (not waiting) in self._queues_shown:
            self._queues_shown.discard(not waiting)
            self._loop.call_soon_threadsafe(self._revise)

    def renew(self, worker: Announcement) -> None:
        """Starts a new epoch, which holds nothing."""
        self.log = FeedLog(worker, secrets.token_hex(8))
        self._revise()

    def status(self) -> Status:
        load = self._load()
        self._queues_shown.add(bool(load.waiting))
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
        status_due_s, revision = 0.0, self.revision
        while not self.closed:
            log = self.log
            if epoch != log.epoch:
                epoch, seq = log.epoch, -1
            if self._loop.time() >= status_due_s or revision != self.revision:
                status_due_s, revision = self._loop.time() + HEARTBEAT_S, self.revision
                yield [self.status()]
            entries = log.since(seq)
            if entries is None:
                for page in log.snapshot():
                    seq = page.seq
                    yield [page]
            elif entries:
                seq = entries[:CHANGES_PER_BATCH][-1].change.seq
                yield [entry.change for entry in entries[:CHANGES_PER_BATCH]]
                await asyncio.sleep(GATHER_S if len(entries) < CHANGES_PER_BATCH else 0)
            await self.wait(seq, revision, status_due_s - self._loop.time())

    def _revise(self) -> None:
        self.revision += 1
        self._wake()

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
