"""Timeouts that count only the time in which the event loop ran, so that a stall of ours never times out a peer."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

LEAST_TICKS = 10  # an exchange takes several turns of the loop, however long each one lasts
LONGEST_TICK_S = 0.25


@contextlib.asynccontextmanager
async def running_timeout(timeout_s: float) -> AsyncIterator[None]:
    """Like `asyncio.timeout`, but the time is counted in ticks, and a late tick counts no more than a punctual one."""
    loop = asyncio.get_running_loop()
    ticks = max(LEAST_TICKS, round(timeout_s / LONGEST_TICK_S))
    timer: asyncio.TimerHandle

    def tick(ticks_left: int) -> None:
        nonlocal timer
        if ticks_left:
            timer = loop.call_later(timeout_s / ticks, tick, ticks_left - 1)
        else:
            deadline.reschedule(loop.time())

    async with asyncio.timeout(None) as deadline:
        timer = loop.call_later(timeout_s / ticks, tick, ticks - 1)
        try:
            yield
        finally:
            timer.cancel()
