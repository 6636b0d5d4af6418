"""Reads a feed from the worker or its sidecar, at `GET /cache/events`."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing

from worker.net.shortage import is_own_shortage
from worker.protocol.feed import FeedError, Status, decode_message

from ..control import CONTROL_FAULTS, Control, RefusedError, describe
from ..member import FeedSourceName, Member
from .sync import FeedSync

RETRY_S = 0.25


class HttpSource:
    """Implements `FeedSource`. It ends its stream once `should_yield` says that a better source is available."""

    name: FeedSourceName = "http"

    def __init__(self, member: Member, control: Control, should_yield: Callable[[], bool]) -> None:
        self._member = member
        self._control = control
        self._should_yield = should_yield

    def is_available(self) -> bool:
        """A worker has a feed if its `/health` gives a position in one."""
        return bool(self._member.positions)

    async def read(self, sync: FeedSync) -> None:
        try:
            await self._read_stream(sync)
        except (*CONTROL_FAULTS, RefusedError, FeedError) as error:
            self._report(error)
            await asyncio.sleep(RETRY_S)

    def _report(self, error: Exception) -> None:
        if is_own_shortage(error):
            self._member.note_no_feed()
            return
        if isinstance(error, FeedError):  # the worker is the last resort, so only a snapshot can mend the index
            self._member.note_feed_gap()
        problem = f"cannot read its feed: {describe(error)}"
        if isinstance(error, RefusedError) and error.status in (401, 403):
            problem += "; give the router that token as --worker-admin-token"
        self._member.note_feed_failure(problem)

    async def _read_stream(self, sync: FeedSync) -> None:
        member = self._member
        params = {"rank": str(member.rank)}
        resume_point = sync.start()
        if resume_point:
            params |= {"epoch": resume_point.epoch, "after": str(resume_point.seq)}
        url = f"{member.feed_url or member.url}/cache/events"
        async with aclosing(self._control.lines(url, params)) as lines:
            async for line in lines:
                message = decode_message(line)
                if isinstance(message, Status) and member.feed_engine_url not in (None, message.worker.url):
                    raise FeedError(f"it is that of another engine, {message.worker.url}")
                sync.receive(message)
                if not sync.is_loading and (sync.is_superseded or self._should_yield()):
                    return
        raise ConnectionResetError("the worker closed it")
