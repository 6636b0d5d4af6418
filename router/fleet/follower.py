"""Keeps one worker's index current: from Redis while that keeps up, and otherwise from the worker itself.

Both carry the same numbered changes, so the follower moves between them without loading anything again.
"""

import asyncio
import logging
import time
from contextlib import aclosing

from worker.protocol.feed import Change, FeedError, Snapshot, Status, decode_message
from worker.protocol.redis_layout import REDIS_FAULTS, FeedKeys, feed_name

from ..placement.index import BlockIndex, FeedGapError
from ..placement.placer import Placer
from .control import CONTROL_FAULTS, Control, RefusedError, describe
from .leases import Leases
from .member import Member
from .redis_feed import load_index, read_changes

log = logging.getLogger("warmroute.fleet")

READ_WAIT_MS = 500
RETRY_S = 0.25
REDIS_REST_S = 2.0  # after a fault in Redis's copy of the feed


class Follower:
    def __init__(
        self, member: Member, placer: Placer, control: Control, leases: Leases | None, fingerprint: str | None
    ) -> None:
        self._member = member
        self._holdings = member.view.holdings
        self._placer = placer
        self._control = control
        self._leases = leases
        self._fingerprint = fingerprint
        self._redis_after_s = 0.0

    async def run(self) -> None:
        while True:
            if not self._member.positions:
                await asyncio.sleep(RETRY_S / (1 if self._member.probed else 10))
            elif self._leases and self._lease():
                await self._follow_redis(self._leases)
            else:
                await self._follow_worker()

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
                self._holdings.distrust()

    async def _read_redis(self, leases: Leases, lease: Status) -> None:
        keys = FeedKeys(feed_name(lease.worker.id, lease.worker.rank))
        self._note_status(lease)
        index = self._holdings.index
        if index is None or index.epoch != lease.epoch:
            self._install(await load_index(leases.redis, keys, lease.epoch), "redis")
            return
        changes = await read_changes(leases.redis, keys, index.seq, wait_ms=READ_WAIT_MS)
        if self._holdings.index is index:
            self._apply(changes)
            if not changes and index.seq < lease.seq:
                raise FeedGapError(f"the changes after {index.seq} are gone")
            self._following("redis")

    async def _follow_worker(self) -> None:
        try:
            await self._read_worker()
        except (*CONTROL_FAULTS, RefusedError, FeedError) as error:
            self._holdings.current = False
            if isinstance(error, FeedError):
                self._holdings.distrust()
            problem = f"cannot read its feed: {describe(error)}"
            if isinstance(error, RefusedError) and error.status in (401, 403):
                problem += "; give the router that token as --worker-admin-token"
            if not self._member.feed_problem and self._member.state != "down":
                log.warning("worker %s: %s", self._member.view.id, problem)
            self._member.feed_source, self._member.feed_problem = None, problem
            await asyncio.sleep(RETRY_S)

    async def _read_worker(self) -> None:
        index = self._holdings.index
        params = {"epoch": index.epoch, "after": str(index.seq)} if index else {}
        loading: BlockIndex | None = None
        async with aclosing(self._control.lines(f"{self._member.url}/cache/events", params)) as lines:
            async for line in lines:
                message = decode_message(line)
                if isinstance(message, Status):
                    self._note_status(message)
                    if index and index.epoch == message.epoch:
                        self._following("http")
                elif isinstance(message, Snapshot):
                    loading = BlockIndex(message.epoch, message.seq) if message.first or not loading else loading
                    loading.place(message.device, message.host)
                    if message.last:
                        index, loading = loading, None
                        self._install(index, "http")
                elif message and self._holdings.index is index:
                    self._apply([message])
                if not loading and (self._holdings.index is not index or self._lease()):
                    return
        raise ConnectionResetError("the worker closed it")

    def _install(self, index: BlockIndex, source: str) -> None:
        self._holdings.install(index, time.monotonic())
        self._following(source)

    def _apply(self, changes: list[Change]) -> None:
        for change in changes:
            if self._holdings.index is None or change.epoch != self._holdings.index.epoch:
                raise FeedGapError("the worker has restarted")
            self._placer.apply(self._member.view, change, time.monotonic())

    def _following(self, source: str) -> None:
        if not self._holdings.current and self._holdings.index:
            self._holdings.resume()
        self._member.feed_source, self._member.feed_problem = source, None

    def _note_status(self, status: Status) -> None:
        member, holdings, worker = self._member, self._holdings, status.worker
        member.view.note_report(status.load, time.monotonic())
        if worker == member.announcement:
            return
        member.announcement = worker
        if worker.block_size != holdings.block_size:
            holdings.forget()
        holdings.block_size = worker.block_size
        holdings.capacity_tokens, holdings.host_capacity_tokens = worker.capacity_tokens, worker.host_capacity_tokens
        mismatch = bool(self._fingerprint and worker.fingerprint and worker.fingerprint != self._fingerprint)
        holdings.comparable = self._fingerprint is not None and not mismatch
        member.key_problem = None
        if mismatch:
            member.key_problem = (
                f"its tokenizer or chat template (fingerprint {worker.fingerprint}) is not the router's "
                f"({self._fingerprint}), so it is matched approximately; give both the same --model"
            )
            log.warning("worker %s: %s", worker.id, member.key_problem)
        self._placer.set_workers(self._placer.workers)
