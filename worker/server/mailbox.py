"""Carries outputs from the step loop's thread to the event loop, with one wake-up for a whole step."""

import asyncio
from collections import deque

from ..engine.request import Output


class Mailbox:
    def __init__(self) -> None:
        self._letters: deque[tuple[asyncio.Queue[Output], Output]] = deque()
        self._announced = False

    def post(self, loop: asyncio.AbstractEventLoop, queue: asyncio.Queue[Output], output: Output) -> None:
        self._letters.append((queue, output))
        if not self._announced:
            self._announced = True
            loop.call_soon_threadsafe(self._hand_out)

    def _hand_out(self) -> None:
        self._announced = False  # before reading, so that a letter posted from here on is announced again
        while self._letters:
            queue, output = self._letters.popleft()
            queue.put_nowait(output)
