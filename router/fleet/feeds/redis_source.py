"""Reads a worker's feed from its copy in Redis."""

import logging
import time

from worker.net.redis_link import REDIS_FAULTS, WrongTypeError
from worker.protocol.feed import FeedError, Status
from worker.protocol.redis_layout import feed_name

from ..member import FeedSourceName, Member
from .leases import Leases
from .sync import FeedSync

log = logging.getLogger("warmroute.fleet")

COOLDOWN_S = 2.0  # after a fault, Redis is left alone for this long
LAG_COOLDOWN_S = 20.0  # likewise, once the router has fallen behind in it


class RedisSource:
    """Implements `FeedSource`. It is available while Redis has the worker's lease and keeps up with its changes.

    A router that reads Redis too slowly turns to the worker for a while, unless it cannot read the worker's feed.
    """

    name: FeedSourceName = "redis"

    def __init__(self, member: Member, leases: Leases) -> None:
        self._member = member
        self._leases = leases
        self._reader = leases.reader
        self._cooldown_until_s = 0.0
        self._lag_cooldown_until_s = 0.0
        self._worker_feed_failed = False  # during that cooldown

    def is_available(self) -> bool:
        return self._lease() is not None

    async def read(self, sync: FeedSync) -> None:
        lease = self._lease()
        if lease is None:
            return
        try:
            await self._read_epoch(sync, lease)
        except (FeedError, WrongTypeError) as error:
            log.info("cannot follow %s in Redis: %s", self._member.view.id, error)
            self._cooldown_until_s = time.monotonic() + COOLDOWN_S
            if self._member.feed_problem:  # otherwise the worker's own stream resumes where Redis stopped
                self._member.note_feed_gap()
        except REDIS_FAULTS as error:
            self._leases.report(error)
            self._cooldown_until_s = time.monotonic() + COOLDOWN_S

    async def _read_epoch(self, sync: FeedSync, lease: Status) -> None:
        name = feed_name(lease.worker.id, lease.worker.rank)
        epoch = lease.epoch
        self._member.note_lease(lease)
        sync.note_status(lease)
        if sync.start(epoch) is None:
            await self._reader.load(name, epoch, sync, is_wanted=lambda: self._lease_of(epoch) is not None)
            return
        with self._reader.tailing(name, sync) as tail:
            while not sync.is_superseded:
                latest = self._lease_of(epoch)
                if latest is None:
                    return
                sync.note_status(latest)
                sync.expect(latest.seq)
                await self._reader.catch_up(tail)
                sync.confirm()
                if self._member.is_lagging and self._member.positions:
                    self._note_lag()
                await tail.wait_for_leases()

    def _note_lag(self) -> None:
        if time.monotonic() >= self._lag_cooldown_until_s:
            log.warning(
                "worker %s: its feed in Redis is read too slowly, so it is read over HTTP", self._member.view.id
            )
            self._lag_cooldown_until_s = time.monotonic() + LAG_COOLDOWN_S
            self._worker_feed_failed = False

    def _lease(self) -> Status | None:
        now_s = time.monotonic()
        if now_s < self._cooldown_until_s:
            return None
        if now_s < self._lag_cooldown_until_s and not self._worker_feed_failed:
            self._worker_feed_failed = bool(self._member.feed_problem or not self._member.positions)
            return None
        return self._leases.current(self._member)

    def _lease_of(self, epoch: str) -> Status | None:
        lease = self._lease()
        return lease if lease and lease.epoch == epoch else None
