"""Keeps a worker's feed in Redis, through outages and restarts of either side."""

import asyncio
import contextlib
import logging
import time

from msgspec import Struct
from msgspec.structs import replace

from ..net.redis_link import REDIS_FAULTS, Command, RedisLink, WrongTypeError, expiring, script
from ..protocol.feed import FeedError, Status, decode_message, encode_message
from ..protocol.redis_layout import feed_name
from . import redis_scripts
from .feed import GATHER_S, HEARTBEAT_S, Feed
from .log import KEPT_CHANGES, Entry

log = logging.getLogger("warmroute.publisher")

LEASE_MS = 5000
RETRY_S = 0.5
CHANGES_PER_WRITE = 16
KEPT_NOTIFICATIONS = 8192  # the length of the fleet's notification stream
NOTIFICATIONS_TTL_MS = 2000


class Written(Struct):
    """What Redis should hold."""

    seq: int
    blocks: int
    host_blocks: int


class RedisWriter:
    """Copies one feed to Redis: a snapshot at first and after any mismatch, then each change. It renews the lease.

    After a change it appends the feed's name to the fleet's notification stream, on which routers block. If that
    notification is lost, a router still sees the newer sequence number in the lease.
    """

    def __init__(self, url: str, feed: Feed, fleet: str | None = None) -> None:
        self.problem: str | None = "not connected yet"
        self._redis = RedisLink(url, fleet)
        self._url = self._redis.url.shown
        self._feed = feed
        self._log = feed.log  # the epoch being written
        self._status = feed.status()
        self._name = feed_name(feed.worker.id, feed.worker.rank)
        self._keys = self._redis.keys.feed(self._name)
        self._key_list = [self._keys.lease, self._keys.blocks, self._keys.host, self._keys.changes]
        self._staging: tuple[str, ...] = ()  # the staging keys of a snapshot that was not swapped in
        self._written: Written | None = None
        # A new process takes the lease from its predecessor once. Never again, or two with one id would fight.
        self._may_take_lease = True
        self._lease_taken = False
        self._register_due_s = 0.0

    async def run(self) -> None:
        """Until cancelled; then it removes the worker's keys."""
        try:
            while True:
                await self._write_and_wait()
        finally:
            await self._resign()

    async def _write_and_wait(self) -> None:
        revision = self._feed.revision
        try:
            outcome = await self._write()
        except REDIS_FAULTS as error:
            if isinstance(error, WrongTypeError):  # a snapshot replaces the sets and the stream, whatever they are
                self._written = None
            reason = str(error) or type(error).__name__
            self._set_problem(f"cannot write to Redis at {self._url} ({reason}): start it, or check --redis-url")
            await asyncio.sleep(RETRY_S)
            return
        if outcome == redis_scripts.LEASE_TAKEN:
            self._set_problem(f"another process publishes as {self._feed.worker.id!r}; give each worker its own --id")
            await asyncio.sleep(HEARTBEAT_S)
        elif self._written:
            self._set_problem(None)
            if self._log.seq - self._written.seq < CHANGES_PER_WRITE:
                await asyncio.sleep(GATHER_S)
            await self._feed.wait(self._written.seq, revision, HEARTBEAT_S)

    async def _write(self) -> int:
        if self._log is not self._feed.log:
            self._log = self._feed.log
            self._written = None
            if not self._lease_taken:  # the lease is that of our own previous epoch
                self._may_take_lease = True
        self._status = self._feed.status()
        entries = self._log.since(self._written.seq) if self._written else None
        if entries is None:
            outcome = await self._republish()
        else:
            outcome = await self._send(entries[:CHANGES_PER_WRITE])
        self._lease_taken = outcome == redis_scripts.LEASE_TAKEN
        if outcome == redis_scripts.OUT_OF_STEP:
            self._written = None
        elif outcome == redis_scripts.OK:
            await self._notify_and_register(changed=bool(entries))
        elif self._lease_taken:
            await self._stay_findable()
        return outcome

    async def _stay_findable(self) -> None:
        """While a worker at another URL holds our id, a lease with no feed leads routers here. They then see both."""
        worker = self._status.worker
        holder = await self._redis.call("HGET", self._keys.lease, "status")
        try:
            status = decode_message(holder or b"")
        except FeedError:
            return
        if not isinstance(status, Status) or status.worker.url == worker.url:  # our own successor
            return
        spare = replace(worker, id=f"{worker.id}@{worker.url.partition('://')[2]}")
        name = feed_name(spare.id, spare.rank)
        fields = ("seq", self._status.seq, "status", encode_message(replace(self._status, worker=spare)))
        lease = expiring(LEASE_MS, "HSET", self._redis.keys.feed(name).lease, *fields)
        await self._redis.batch([lease, expiring(2 * LEASE_MS, "SADD", self._redis.keys.feeds, name)])

    async def _notify_and_register(self, changed: bool) -> None:
        commands: list[Command] = []
        if changed:
            stream = self._redis.keys.bell
            notification = ("MAXLEN", "~", KEPT_NOTIFICATIONS, "*", "feed", self._name)
            commands.append(expiring(NOTIFICATIONS_TTL_MS, "XADD", stream, *notification))
        if time.monotonic() >= self._register_due_s:
            commands.append(expiring(2 * LEASE_MS, "SADD", self._redis.keys.feeds, self._name))
            self._register_due_s = time.monotonic() + HEARTBEAT_S / 2
        if commands:
            await self._redis.batch(commands)

    async def _send(self, entries: list[Entry]) -> int:
        written = self._written
        assert written is not None
        args = [*self._arguments(written), KEPT_CHANGES]
        for entry in entries:
            change = entry.change
            args += [change.seq, encode_message(change), change.device, change.host, change.gone]
        outcome = int(await self._redis.call(*script(redis_scripts.APPEND, self._key_list, *args)))
        if outcome == redis_scripts.OK and entries:
            self._written = Written(entries[-1].change.seq, entries[-1].blocks, entries[-1].host_blocks)
        return outcome

    async def _republish(self) -> int:
        """Fills staging sets and swaps them in at once, so that no reader sees half a cache."""
        if self._staging:
            await self._redis.call("UNLINK", *self._staging)
        written = Written(self._log.seq, 0, 0)
        staging = self._keys.staging(self._log.epoch, written.seq)
        self._staging = staging
        for page in self._log.snapshot():
            written.blocks += (len(page.device) + len(page.host)) // 8
            written.host_blocks += len(page.host) // 8
            await self._redis.call(*script(redis_scripts.STAGE, staging, 2 * LEASE_MS, page.device, page.host))
        args = [*self._arguments(written), int(self._may_take_lease)]
        outcome = int(await self._redis.call(*script(redis_scripts.SWAP, [*self._key_list, *staging], *args)))
        if outcome == redis_scripts.OK:
            self._written = written
            self._may_take_lease = False
            self._register_due_s = 0.0
            self._staging = ()
        return outcome

    def _arguments(self, written: Written) -> list[str | bytes | int]:
        status = encode_message(self._status)
        return [self._log.epoch, LEASE_MS, status, written.seq, written.blocks, written.host_blocks]

    async def _resign(self) -> None:
        with contextlib.suppress(*REDIS_FAULTS):  # the keys expire anyway
            resign = script(redis_scripts.RESIGN, self._key_list, self._log.epoch)
            if await self._redis.call(*resign) == redis_scripts.OK:
                await self._redis.call("SREM", self._redis.keys.feeds, self._name)
        await self._redis.aclose()

    def _set_problem(self, problem: str | None) -> None:
        if problem and problem != self.problem:
            log.warning("%s; routers read this worker's feed over HTTP meanwhile", problem)
        elif self.problem and not problem:
            log.info("publishing to Redis at %s", self._url)
        self.problem = problem


def redis_health(writers: list[RedisWriter]) -> str:
    """The `redis` field of `GET /health`."""
    if not writers:
        return "off"
    return "down" if any(writer.problem for writer in writers) else "ok"
