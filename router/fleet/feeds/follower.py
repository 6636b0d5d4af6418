"""Keeps one worker's index current: from Redis while that keeps up, and otherwise from the worker itself.

Both sources carry the same numbered changes, so the follower moves between them without loading anything again.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from worker.protocol.feed import Change, Status

from ...scheduling.index import BlockIndex
from ...scheduling.placer import Placer
from ..control import Control
from ..member import FeedSourceName, Member
from .http_source import HttpSource
from .leases import Leases
from .redis_source import RedisSource
from .sync import FeedSync

FIRST_POLL_S = 0.025  # short, since the first health check is about to say where the feed is
MAX_POLL_S = 0.25


class FeedSource(Protocol):
    """A place to read one worker's feed from. It does the I/O, and leaves every decision to a `FeedSync`."""

    name: FeedSourceName

    def is_available(self) -> bool: ...

    async def read(self, sync: FeedSync) -> None:
        """Returns when a source should be chosen again. It reports its own faults to the member."""


def feed_sources(member: Member, control: Control, leases: Leases | None) -> list[FeedSource]:
    """In the order of preference."""
    if leases is None:
        return [HttpSource(member, control, should_yield=lambda: False)]
    redis = RedisSource(member, leases)
    return [redis, HttpSource(member, control, should_yield=redis.is_available)]


class Follower:
    """Reads from the first available source. It calls `on_announcement` when the worker says something new."""

    def __init__(
        self, member: Member, placer: Placer, sources: Sequence[FeedSource], on_announcement: Callable[[], None]
    ) -> None:
        self._member = member
        self._placer = placer
        self._sources = sources
        self._on_announcement = on_announcement

    async def run(self) -> None:
        poll_s = FIRST_POLL_S
        while True:
            source = next((each for each in self._sources if each.is_available()), None)
            if source:
                owner = _MemberIndex(self._member, self._placer, source.name, self._on_announcement)
                await source.read(FeedSync(owner))
            else:
                self._member.note_no_feed()
                await asyncio.sleep(poll_s)
                poll_s = min(2 * poll_s, MAX_POLL_S)


class _MemberIndex:
    """Implements `IndexOwner`: it adds the time to what a `FeedSync` decides, and tells the member and the placer."""

    def __init__(
        self, member: Member, placer: Placer, source: FeedSourceName, on_announcement: Callable[[], None]
    ) -> None:
        self._member = member
        self._placer = placer
        self._source: FeedSourceName = source
        self._on_announcement = on_announcement

    @property
    def index(self) -> BlockIndex | None:
        return self._member.index

    def note_status(self, status: Status) -> None:
        self._member.lag.note_head(status.epoch, status.seq, time.monotonic())
        self._placer.note_report(self._member.view, status.load, time.monotonic())
        if self._member.note_status(status):
            self._on_announcement()

    def install(self, index: BlockIndex) -> None:
        self._member.note_snapshot(index, time.monotonic())

    def apply(self, change: Change) -> None:
        self._placer.apply(self._member.view, change, time.monotonic())

    def note_following(self) -> None:
        self._member.note_following(self._source)
