"""Watches the workers' leases in Redis."""

import asyncio
import functools
import logging
import time
from collections.abc import Callable

from msgspec.structs import replace
from redis.exceptions import ResponseError

from worker.net.http import normalize_url
from worker.net.redis_link import REDIS_FAULTS, RedisLink, is_wrong_type
from worker.protocol.errors import SetupError
from worker.protocol.feed import FeedError, Status, decode_message, parse_count
from worker.protocol.redis_layout import feed_name

from ..control import describe
from ..member import KEPT_POSITIONS, Member
from .redis_reader import RedisReader

log = logging.getLogger("warmroute.fleet")

INTERVAL_S = 0.5
LEASES_PER_READ = 128
POLICY_INTERVAL_S = 10.0

_normalize_url = functools.lru_cache(maxsize=16_384)(normalize_url)  # each poll reads every lease again


class Leases:
    """Polls every lease twice a second. A lease says that a worker is alive, and how far its feed in Redis has got.

    It also owns the router's link to Redis, and `problem` says why Redis is unavailable.
    """

    def __init__(self, url: str, fleet: str | None = None) -> None:
        self.redis = RedisLink(url, fleet)
        self.reader = RedisReader(self.redis)
        self.problem: str | None = None
        self.eviction_policy: str | None = None  # by which Redis drops keys when it is full, if it does
        self.by_name: dict[str, Status] = {}  # in the order in which their epochs appeared
        self.by_url: dict[tuple[str, int], Status] = {}  # the latest for each worker's URL and rank
        self.polled = asyncio.Event()
        self._url = self.redis.url.shown
        self._unreadable: set[str] = set()
        self._policy_due_s = 0.0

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
                await self._check_eviction_policy()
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
            commands = [("HMGET", keys.feed(name).lease, "seq", "status") for name in page]
            for name, row in zip(page, await self.redis.batch(commands, keep_errors=True), strict=True):
                if isinstance(row, ResponseError) and not is_wrong_type(row):
                    raise self.redis.refusal(row)
                if isinstance(row, ResponseError) or row[1]:
                    leases[name] = self._read(name, row)
        expired = [name for name in names if name not in leases]
        if expired:  # a live worker adds its name again within a second
            await self.redis.batch([("SREM", keys.feeds, *expired)], keep_errors=True)
        self._keep({name: lease for name, lease in leases.items() if lease})
        self._unreadable &= {name for name, lease in leases.items() if not lease}

    def _keep(self, leases: dict[str, Status]) -> None:
        """A crashed process's lease lasts a few seconds more. Its successor's comes later, and so takes the URL."""
        known = self.by_name
        continued = {name: leases[name] for name in known if name in leases and leases[name].epoch == known[name].epoch}
        self.by_name = continued | leases
        self.by_url = {(lease.worker.url, lease.worker.rank): lease for lease in self.by_name.values()}

    def _read(self, name: str, row: list[bytes] | ResponseError) -> Status | None:
        try:
            return _decode_lease(name, row)
        except (FeedError, SetupError) as error:
            if name not in self._unreadable:
                log.warning("cannot read the lease of %r: %s", name, error)
                self._unreadable.add(name)
            return None

    async def _check_eviction_policy(self) -> None:
        if time.monotonic() < self._policy_due_s:
            return
        self._policy_due_s = time.monotonic() + POLICY_INTERVAL_S
        policy = await self.redis.eviction_policy()
        if policy and policy != self.eviction_policy:
            log.warning("Redis at %s evicts keys by %s: set its maxmemory-policy to noeviction", self._url, policy)
        self.eviction_policy = policy


def _decode_lease(name: str, row: list[bytes] | ResponseError) -> Status:
    """`row` has the fields `seq` and `status`. Raises FeedError, or SetupError for a URL."""
    if isinstance(row, ResponseError):
        raise FeedError("its key is not a hash")
    seq = parse_count(row[0])
    lease = decode_message(row[1])
    if not isinstance(lease, Status) or seq is None:
        raise FeedError("it holds no status")
    worker = lease.worker
    if name != feed_name(worker.id, worker.rank):
        raise FeedError(f"it holds the status of {worker.id!r}, rank {worker.rank}")
    feed_url = _normalize_url(worker.feed_url) if worker.feed_url else None
    lease.worker = replace(worker, url=_normalize_url(worker.url), feed_url=feed_url)
    lease.seq = seq  # how far Redis has got, which the worker itself may be beyond
    return lease
