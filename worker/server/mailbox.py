"""Carries outputs from the step loop's thread to the event loop, with one wake-up for a whole step."""

import asyncio
from collections import deque

from ..engine.request import Output


class Mailbox:
    """A thread-safe queue in front of the requests' asyncio queues. A step of 256 tokens wakes the event loop once."""

    def __init__(self) -> None:
        self._pending: deque[tuple[asyncio.Queue[Output], Output]] = deque()
        self._wakeup_scheduled = False

    def post(self, loop: asyncio.AbstractEventLoop, queue: asyncio.Queue[Output], output: Output) -> None:
        self._pending.append((queue, output))
        if not self._wakeup_scheduled:
            self._wakeup_scheduled = True
            loop.call_soon_threadsafe(self._deliver_pending)

    def _deliver_pending(self) -> None:
        self._wakeup_scheduled = (
            False  # before reading, so that an output posted from here on schedules another wake-up
        )
        while self._pending:
            queue, output = self._pending.popleft()
            queue.put_nowait(output)
