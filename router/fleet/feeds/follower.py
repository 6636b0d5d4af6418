"""Keeps one worker's index current: from Redis while that keeps up, and otherwise from the worker itself.

Both carry the same numbered changes, so the follower moves between them without loading anything again.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import aclosing
from functools import partial

from worker.net.redis_link import REDIS_FAULTS
from worker.protocol.feed import Announcement, Change, Coverage, FeedError, Snapshot, Status, decode_message
from worker.protocol.redis_layout import feed_name

from ...scheduling.index import BlockIndex, FeedGapError
from ...scheduling.placer import Placer
from ...scheduling.usable_hit import UsableHit
from ..control import CONTROL_FAULTS, Control, RefusedError, describe
from ..member import Member
from .leases import Leases

log = logging.getLogger("warmroute.fleet")

RETRY_S = 0.25
REDIS_REST_S = 2.0  # after a fault in Redis's copy of the feed


class Follower:
    def __init__(
        self, member: Member, placer: Placer, control: Control, leases: Leases | None, on_change: Callable[[], None]
    ) -> None:
        self._member = member
        self._kv_cache = member.view.kv_cache
        self._placer = placer
        self._control = control
        self._leases = leases
        self._on_change = on_change
        self._redis_after_s = 0.0

    async def run(self) -> None:
        pause_s = RETRY_S / 10  # short at first, for the first health check
        while True:
            if self._leases and self._lease():
                await self._follow_redis(self._leases)
            elif self._member.positions:
                await self._follow_worker()
            else:
                self._kv_cache.current, self._member.feed_source = False, None
                await asyncio.sleep(pause_s)
                pause_s = min(2 * pause_s, RETRY_S)

    def _lease(self) -> Status | None:
        return self._leases.current(self._member) if self._leases and time.monotonic() >= self._redis_after_s else None

    async def _follow_redis(self, leases: Leases) -> None:
        try:
            while lease := self._lease():
                await self._read_redis(leases, lease)
        except REDIS_FAULTS as error:
            leases.report(error)
            self._redis_after_s = time.monotonic() + REDIS_REST_S
        except FeedError as error:
            # Nothing after the fault was applied, so the worker's own feed can carry on from there.
            log.info("cannot follow %s in Redis: %s", self._member.view.id, error)
            self._redis_after_s = time.monotonic() + REDIS_REST_S
            if self._member.feed_problem:
                self._kv_cache.distrust()

    async def _read_redis(self, leases: Leases, lease: Status) -> None:
        name, epoch = feed_name(lease.worker.id, lease.worker.rank), lease.epoch

        def same_lease() -> Status | None:
            return current if (current := self._lease()) and current.epoch == epoch else None

        self._note_status(lease)
        index = self._kv_cache.index
        if index is None or index.epoch != epoch:
            if loaded := await leases.feeds.load(name, epoch, lambda: bool(same_lease())):
                self._install(loaded, "redis")
            return
        with leases.feeds.tailing(name, index, partial(self._apply, index)) as tail:
            while self._kv_cache.index is index and (latest := same_lease()):
                self._note_status(latest)
                await leases.feeds.reach(tail, latest.seq)
                self._following("redis")
                await tail.wait()

    async def _follow_worker(self) -> None:
        try:
            await self._read_worker()
        except (*CONTROL_FAULTS, RefusedError, FeedError) as error:
            self._kv_cache.current = False
            if isinstance(error, FeedError):
                self._kv_cache.distrust()
            problem = f"cannot read its feed: {describe(error)}"
            if isinstance(error, RefusedError) and error.status in (401, 403):
                problem += "; give the router that token as --worker-admin-token"
            if not self._member.feed_problem and self._member.state != "down":
                log.warning("worker %s: %s", self._member.view.id, problem)
            self._member.feed_source, self._member.feed_problem = None, problem
            await asyncio.sleep(RETRY_S)

    async def _read_worker(self) -> None:
        index = self._kv_cache.index
        params = {"rank": str(self._member.rank)} | ({"epoch": index.epoch, "after": str(index.seq)} if index else {})
        url = f"{self._member.feed_url or self._member.url}/cache/events"
        loading: BlockIndex | None = None
        owed = False  # the last line was a status with a later number, so the next must bring changes
        async with aclosing(self._control.lines(url, params)) as lines:
            async for line in lines:
                message = decode_message(line)
                if isinstance(message, Status):
                    self._note_status(message)
                    if index and index.epoch == message.epoch:
                        if owed:
                            raise FeedGapError(f"the changes after {index.seq} did not come")
                        self._following("http")
                elif isinstance(message, Snapshot):
                    loading = BlockIndex(message.epoch, message.seq) if message.first or not loading else loading
                    loading.place(message.device, message.host)
                    if message.last:
                        index, loading = loading, None
                        self._install(index, "http")
                elif message and self._kv_cache.index is index:
                    self._apply(index, message)
                owed = bool(
                    isinstance(message, Status) and index and index.epoch == message.epoch and index.seq < message.seq
                )
                if not loading and (self._kv_cache.index is not index or self._lease()):
                    return
        raise ConnectionResetError("the worker closed it")

    def _install(self, index: BlockIndex, source: str) -> None:
        self._kv_cache.install(index, time.monotonic())
        self._following(source)

    def _apply(self, index: BlockIndex | None, change: Change) -> None:
        if index is None or self._kv_cache.index is not index or change.epoch != index.epoch:
            raise FeedGapError("the worker has restarted")
        self._placer.apply(self._member.view, change, time.monotonic())

    def _following(self, source: str) -> None:
        if not self._kv_cache.current and self._kv_cache.index:
            self._kv_cache.resume()
        self._member.feed_source, self._member.feed_problem = source, None

    def _note_status(self, status: Status) -> None:
        member, kv_cache, worker = self._member, self._kv_cache, status.worker
        self._placer.note_report(member.view, status.load, time.monotonic())
        kv_cache.checkpoints = status.load.checkpoints
        kv_cache.coverage = status.coverage if worker.block_size else Coverage.NONE
        problem = status.problem or (None if worker.block_size else "it announces no block size")
        if problem and problem != member.coverage_problem:
            log.warning("the index of worker %s is %s: %s", worker.id, kv_cache.quality, problem)
        member.coverage_problem = problem
        if worker != member.announcement:
            self._note_announcement(worker)

    def _note_announcement(self, worker: Announcement) -> None:
        member, kv_cache = self._member, self._kv_cache
        member.announcement, member.feed_url = worker, member.feed_url or worker.feed_url
        if worker.block_size not in (0, kv_cache.block_size):
            kv_cache.forget()
            kv_cache.block_size = worker.block_size
        if worker.hit_limits != kv_cache.usable.limits:
            kv_cache.usable = UsableHit(worker.hit_limits)
        kv_cache.capacity_tokens, kv_cache.host_capacity_tokens = worker.capacity_tokens, worker.host_capacity_tokens
        self._on_change()
