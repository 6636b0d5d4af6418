"""Carries load and sessions between routers, through two Redis streams. No request waits for it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from functools import partial

import msgspec
from msgspec.structs import replace

from worker.net.redis_link import REDIS_FAULTS, Command, expiring, script
from worker.protocol.versioned import decode_versioned

from ..fleet.control import describe
from ..fleet.feeds.leases import Leases
from ..scheduling.placer import Placer
from ..scheduling.replicas import HEARTBEAT_S, LAPSE_S, REPLICAS_VERSION, Report
from ..scheduling.sessions import Binding

log = logging.getLogger("warmroute.fleet")

KEPT_REPORTS = 1024
ENTRIES_PER_SESSION = 4
BATCH_ENTRIES = 512
MIN_WRITE_INTERVAL_S = 0.005  # changes within this time go out together
RETRY_S = 0.5
READ_WAIT_MS = 500

_TIME = "return redis.call('TIME')"  # as a script with a key, so that a cluster asks the server that has the stream


class Peers:
    """Publishes this router's load reports and session bindings, and applies those of the other routers.

    Sessions stay in their stream until they idle out, so a router that starts later reads them all.
    `on_update` is called after entries have been applied. `sources` gives the digests that `Membership` compares.
    """

    def __init__(
        self,
        placer: Placer,
        leases: Leases,
        load_changed: asyncio.Event,
        on_update: Callable[[], None],
        sources: Callable[[], list[int]] = list,
    ) -> None:
        self._sources = sources
        self.problem: str | None = None
        self.caught_up = asyncio.Event()  # set once the stored sessions have been read, or reading has failed
        self._placer = placer
        self._redis = leases.redis
        self._keys = leases.redis.keys
        self._on_update = on_update
        self._load_changed = load_changed
        self._warned_of_unreadable = False
        self._interruptions = self._redis.interruptions

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._publish())
            tasks.create_task(self._listen())

    async def _publish(self) -> None:
        while True:
            self._load_changed.clear()
            try:
                await self._write()
                self.problem = None
            except REDIS_FAULTS as error:
                if not self.problem:
                    log.warning("load and sessions are not shared with other routers now: %s", describe(error))
                self.problem = describe(error)
                await asyncio.sleep(RETRY_S)
            await asyncio.sleep(MIN_WRITE_INTERVAL_S)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_S / 2):
                    await self._load_changed.wait()

    async def _write(self) -> None:
        report = self._placer.replicas.report(time.monotonic())
        if report:
            if report.complete:
                report.sources = self._sources()
            await self._add(self._keys.load, "report", [report], KEPT_REPORTS, 2 * LAPSE_S)
        await self._check_session_stream(is_heartbeat=bool(report and report.complete))
        await self._publish_sessions()

    async def _check_session_stream(self, is_heartbeat: bool) -> None:
        """Trims idle sessions from the stream. If Redis may have lost any, it marks all live ones for publishing."""
        sessions = self._placer.sessions
        interruptions = self._redis.interruptions
        had_fault = self.problem or interruptions != self._interruptions
        if not (had_fault or (is_heartbeat and sessions)):
            return
        oldest_ms = max(0, round(1000 * (time.time() - sessions.rules.idle_s)))
        trim = "XTRIM", self._keys.sessions, "MINID", "~", oldest_ms
        _, stored_entries = await self._redis.batch([trim, ("XLEN", self._keys.sessions)])
        if had_fault or not stored_entries:
            sessions.publish_again(sessions.live(time.monotonic()))
        self._interruptions = interruptions

    async def _publish_sessions(self) -> None:
        rules = self._placer.sessions.rules
        bindings = self._placer.sessions.take_unpublished()
        for start in range(0, len(bindings), BATCH_ENTRIES):
            offset_s = _unix_offset_s()
            batch = bindings[start : start + BATCH_ENTRIES]
            entries = [replace(binding, used_s=round(binding.used_s + offset_s, 3)) for binding in batch]
            await self._add(self._keys.sessions, "session", entries, ENTRIES_PER_SESSION * rules.limit, rules.idle_s)

    async def _add(self, key: str, field: str, entries: Sequence[Report | Binding], kept: int, ttl_s: float) -> None:
        add = partial(expiring, max(1, round(1000 * ttl_s)), "XADD", key, "MAXLEN", "~", kept, "*", field)
        await self._redis.batch([add(msgspec.json.encode(entry)) for entry in entries])

    async def _listen(self) -> None:
        while True:
            try:
                await self._read()
            except REDIS_FAULTS:  # `_publish` logs it
                self.caught_up.set()
                await asyncio.sleep(RETRY_S)

    async def _read(self) -> None:
        """Reads until the link is interrupted: every session, as merging one twice is harmless, and only fresh load."""
        seconds, _ = await self._redis.call(*script(_TIME, [self._keys.load]))
        present = f"{(int(seconds) - round(HEARTBEAT_S)) * 1000}-0".encode()
        after = {self._keys.load: present, self._keys.sessions: b"0-0"}
        interruptions = self._redis.interruptions
        while interruptions == self._redis.interruptions:
            wait: Command = ("BLOCK", READ_WAIT_MS) if self.caught_up.is_set() else ()
            streams = await self._redis.call("XREAD", "COUNT", BATCH_ENTRIES, *wait, "STREAMS", *after, *after.values())
            for key, entries in streams or ():
                after[key.decode()] = entries[-1][0]
                for _, fields in entries:
                    self._apply(dict(zip(fields[::2], fields[1::2], strict=True)))
                self._on_update()
            if all(len(entries) < BATCH_ENTRIES for _, entries in streams or ()):
                self.caught_up.set()

    def _apply(self, fields: dict[bytes, bytes]) -> None:
        try:
            if entry := fields.get(b"session"):
                binding = msgspec.json.decode(entry, type=Binding)
                binding.used_s = min(binding.used_s - _unix_offset_s(), time.monotonic())
                self._placer.sessions.merge(binding, time.monotonic())
            elif entry := fields.get(b"report"):
                self._placer.replicas.apply(decode_versioned(entry, Report, REPLICAS_VERSION), time.monotonic())
        except (ValueError, RecursionError) as error:
            if not self._warned_of_unreadable:
                log.warning("skipping another router's message in Redis: %s", error)
            self._warned_of_unreadable = True


def _unix_offset_s() -> float:
    """Add it to a monotonic time to get a Unix time, which other routers can read."""
    return time.time() - time.monotonic()
