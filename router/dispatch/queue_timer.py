"""Runs the hold queue on the event loop."""

import asyncio
import time

from ..scheduling.queue import HoldQueue

IDLE_RATIO = 4  # after a pass over the queue, the loop is left alone for this many times as long
LONG_IDLE_S = 0.002  # freed room does not wait out a longer pause


class QueueTimer:
    """Passes over the queue when something has changed, and at the latest when the queue asks for it."""

    def __init__(self, queue: HoldQueue) -> None:
        self._queue = queue
        self._timer: asyncio.Handle | None = None
        self._due_s = 0.0
        self._idle_until_s = 0.0

    def held(self, now_s: float) -> None:
        """A request has just joined the queue."""
        self._release_by(self._queue.next_release_s(now_s))

    def changed(self) -> None:
        """A worker may have room now."""
        if not self._queue:
            return
        now_s = time.monotonic()
        if self._idle_until_s - now_s > LONG_IDLE_S:
            self._queue.release_fronts(now_s)
        self._release_by(0)

    def _release_by(self, due_s: float) -> None:
        if not self._queue:
            return
        due_s = max(due_s, self._idle_until_s)
        if self._timer and self._due_s <= due_s:
            return
        if self._timer:
            self._timer.cancel()
        self._due_s = due_s
        self._timer = asyncio.get_running_loop().call_later(max(0.0, due_s - time.monotonic()), self._release)

    def _release(self) -> None:
        self._timer = None
        started_s = time.monotonic()
        self._queue.release(started_s)
        ended_s = time.monotonic()
        self._idle_until_s = ended_s + IDLE_RATIO * (ended_s - started_s)
        self._release_by(self._queue.next_release_s(ended_s))
