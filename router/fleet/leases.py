"""Watches the workers' leases in Redis."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from worker.protocol.errors import SetupError
from worker.protocol.feed import FeedError, Status, decode_message
from worker.protocol.http import normalize_url
from worker.protocol.redis_layout import (
    FEEDS_KEY,
    REDIS_FAULTS,
    FeedKeys,
    check_topology,
    connect,
    display_url,
    feed_name,
)

from .control import describe
from .member import Member

log = logging.getLogger("warmroute.fleet")

INTERVAL_S = 0.5


class Leases:
    def __init__(self, url: str) -> None:
        self.redis = connect(url)
        self.problem: str | None = None
        self.by_name: dict[str, Status] = {}
        self.by_url: dict[tuple[str, int], Status] = {}  # and rank
        self.polled = asyncio.Event()
        self._url = display_url(url)
        self._unreadable: set[str] = set()

    def current(self, member: Member) -> Status | None:
        """The member's lease, if Redis has its present epoch and is keeping up with its changes."""
        if self.problem:
            return None
        if not member.positions:  # its sidecar may be out of the router's reach
            lease = self.by_url.get((member.url, member.rank))
            return lease if lease and lease.worker.feed_url else None
        settled = member.positions[0]
        lease = self.by_name.get(feed_name(settled.id, settled.rank))
        if lease is None or lease.epoch != settled.epoch:
            return None
        return lease if lease.seq >= settled.seq or len(member.positions) < 3 else None

    def report(self, error: BaseException) -> None:
        if not self.problem:
            log.warning("Redis at %s is unavailable (%s); reading feeds from the workers", self._url, describe(error))
        self.problem = describe(error)

    async def run(self, on_poll: Callable[[], None]) -> None:
        while True:
            try:
                await self._poll()
                if self.problem:
                    log.info("Redis at %s is back", self._url)
                self.problem = None
                on_poll()
            except REDIS_FAULTS as error:
                self.report(error)
            self.polled.set()
            await asyncio.sleep(INTERVAL_S)

    async def _poll(self) -> None:
        if self.problem or not self.polled.is_set():
            await check_topology(self.redis)
        members: Any = await self.redis.smembers(FEEDS_KEY)
        names = [name.decode(errors="replace") for name in members]
        async with self.redis.pipeline(transaction=False) as pipe:
            for name in names:
                pipe.hmget(FeedKeys(name).lease, ["seq", "status"])
            rows = dict(zip(names, await pipe.execute(), strict=True))
            if lapsed := [name for name, (_, status) in rows.items() if status is None]:
                pipe.srem(FEEDS_KEY, *lapsed)  # a live worker adds its name again within a second
                await pipe.execute(raise_on_error=False)
        leases = {name: self._read(name, seq, status) for name, (seq, status) in rows.items() if status}
        self.by_name = {name: lease for name, lease in leases.items() if lease}
        self.by_url = {(lease.worker.url, lease.worker.rank): lease for lease in self.by_name.values()}
        self._unreadable &= leases.keys()

    def _read(self, name: str, seq: bytes | None, status: bytes) -> Status | None:
        try:
            lease = decode_message(status)
            if not isinstance(lease, Status) or not seq or not seq.isdigit():
                raise FeedError("it holds no status")
            lease.worker = replace(lease.worker, url=normalize_url(lease.worker.url))
        except (FeedError, SetupError) as error:
            if name not in self._unreadable:
                log.warning("cannot read the lease of %r: %s", name, error)
                self._unreadable.add(name)
            return None
        lease.seq = int(seq)  # how far Redis has got, which the worker itself may be beyond
        return lease
