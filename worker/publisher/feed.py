"""The live feed: a `FeedLog` on the event loop, which its readers can wait on."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable

from ..protocol.feed import Announcement, Load, Message, Moves, Status
from .log import FeedLog

HEARTBEAT_S = 1.0


class Feed:
    def __init__(self, worker: Announcement, load: Callable[[], Load]) -> None:
        self.log = FeedLog(worker, secrets.token_hex(8))
        self.closed = False
        self._load = load
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()

    def publish(self, moves: Moves, reset: bool) -> None:
        """Safe from any thread, and never blocks."""
        self._loop.call_soon_threadsafe(self._record, moves, reset)

    def status(self) -> Status:
        return self.log.status(self._load())

    def close(self) -> None:
        self.closed = True
        self._changed.set()

    async def wait(self, seq: int, timeout_s: float) -> None:
        """Returns once there is a change after `seq`, or the time is up."""
        if self.log.seq == seq:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    await self._changed.wait()

    async def messages(self, epoch: str | None, seq: int) -> AsyncIterator[Message]:
        """All that a reader at (`epoch`, `seq`) lacks, then changes as they come, with a status every second."""
        if epoch != self.log.epoch:
            seq = -1
        status_due_s = 0.0
        while not self.closed:
            if self._loop.time() >= status_due_s:
                status_due_s = self._loop.time() + HEARTBEAT_S
                yield self.status()
            entries = self.log.since(seq)
            if entries is None:
                for page in self.log.snapshot():
                    seq = page.seq
                    yield page
            else:
                for entry in entries:
                    seq = entry.change.seq
                    yield entry.change
            await self.wait(seq, status_due_s - self._loop.time())

    def _record(self, moves: Moves, reset: bool) -> None:
        self.log.record(moves, reset)
        self._changed.set()
        self._changed = asyncio.Event()
