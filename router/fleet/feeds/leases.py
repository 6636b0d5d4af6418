"""Watches the workers' leases in Redis."""

import asyncio
import logging
from collections.abc import Callable

from msgspec.structs import replace

from worker.net.http import normalize_url
from worker.net.redis_link import REDIS_FAULTS, RedisLink
from worker.protocol.errors import SetupError
from worker.protocol.feed import FeedError, Status, decode_message
from worker.protocol.redis_layout import feed_name

from ..control import describe
from ..member import KEPT_POSITIONS, Member
from .redis_reader import RedisReader

log = logging.getLogger("warmroute.fleet")

INTERVAL_S = 0.5
LEASES_PER_READ = 128


class Leases:
    """Polls every lease twice a second. A lease says that a worker is alive, and how far its feed in Redis has got.

    It also owns the router's link to Redis, and `problem` says why Redis is unavailable.
    """

    def __init__(self, url: str, fleet: str | None = None) -> None:
        self.redis = RedisLink(url, fleet)
        self.reader = RedisReader(self.redis)
        self.problem: str | None = None
        self.by_name: dict[str, Status] = {}
        self.by_url: dict[tuple[str, int], Status] = {}  # by the worker's URL and rank
        self.polled = asyncio.Event()
        self._url = self.redis.url.shown
        self._unreadable: set[str] = set()

    def current(self, member: Member) -> Status | None:
        """The member's lease, if Redis has its present epoch and is keeping up with its changes."""
        if self.problem:
            return None
        if not member.positions:  # its sidecar may be out of the router's reach
            lease = self.by_url.get((member.url, member.rank))
            return lease if lease and lease.worker.feed_url else None
        oldest = member.positions[0]
        lease = self.by_name.get(feed_name(oldest.id, oldest.rank))
        if lease is None or lease.epoch != oldest.epoch:
            return None
        # Redis lags if it still lacks a change that the worker had two health checks ago.
        lags = lease.seq < oldest.seq and len(member.positions) == KEPT_POSITIONS
        return None if lags else lease

    def report(self, error: BaseException) -> None:
        if not self.problem:
            advice = "start it, or check --redis-url; until then, feeds are read from the workers"
            log.warning("Redis at %s is unavailable (%s): %s", self._url, describe(error), advice)
        self.problem = describe(error)

    async def run(self, on_poll: Callable[[], None]) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.reader.run())
            await self._watch(on_poll)

    async def _watch(self, on_poll: Callable[[], None]) -> None:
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
            await self.reader.note_leases_polled()
            await asyncio.sleep(INTERVAL_S)

    async def _poll(self) -> None:
        keys = self.redis.keys
        # The key never exists, so this changes nothing; but a Redis that is read-only or full refuses it.
        write_nothing = ("XADD", f"{keys.prefix}:probe", "NOMKSTREAM", "*", "", "")
        members, _ = await self.redis.batch([("SMEMBERS", keys.feeds), write_nothing])
        names = [name.decode(errors="replace") for name in members]
        leases: dict[str, Status | None] = {}
        for start in range(0, len(names), LEASES_PER_READ):
            page = names[start : start + LEASES_PER_READ]
            rows = await self.redis.batch([("HMGET", keys.feed(name).lease, "seq", "status") for name in page])
            for name, (seq, status) in zip(page, rows, strict=True):
                if status:
                    leases[name] = self._read(name, seq, status)
        expired = [name for name in names if name not in leases]
        if expired:  # a live worker adds its name again within a second
            await self.redis.batch([("SREM", keys.feeds, *expired)], keep_errors=True)
        self.by_name = {name: lease for name, lease in leases.items() if lease}
        self.by_url = {(lease.worker.url, lease.worker.rank): lease for lease in self.by_name.values()}
        self._unreadable &= leases.keys()

    def _read(self, name: str, seq: bytes | None, status: bytes) -> Status | None:
        try:
            lease = decode_message(status)
            if not isinstance(lease, Status) or not seq or not seq.isdigit():
                raise FeedError("it holds no status")
            known = self.by_name.get(name)
            if not known or known.worker != lease.worker:
                lease.worker = replace(lease.worker, url=normalize_url(lease.worker.url))
        except (FeedError, SetupError) as error:
            if name not in self._unreadable:
                log.warning("cannot read the lease of %r: %s", name, error)
                self._unreadable.add(name)
            return None
        lease.seq = int(seq)  # how far Redis has got, which the worker itself may be beyond
        return lease
