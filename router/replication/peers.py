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
GATHER_S = 0.005  # between two writes
RETRY_S = 0.5
READ_WAIT_MS = 500

_TIME = "return redis.call('TIME')"  # of the server that has the script's key


class Peers:
    """Sessions stay in their stream until they idle out, so a router that starts later reads them all."""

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
        self.caught_up = asyncio.Event()  # with the sessions, or else it has failed to
        self._placer = placer
        self._redis = leases.redis
        self._keys = leases.redis.keys
        self._on_update = on_update
        self._load_changed = load_changed
        self._unreadable = False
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
            await asyncio.sleep(GATHER_S)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_S / 2):
                    await self._load_changed.wait()

    async def _write(self) -> None:
        sessions, rules = self._placer.sessions, self._placer.sessions.rules
        report = self._placer.replicas.report(time.monotonic())
        if report and report.complete:
            report.sources = self._sources()
        if report:
            await self._add(self._keys.load, "report", [report], KEPT_REPORTS, 2 * LAPSE_S)
        interruptions = self._redis.interruptions
        missed = self.problem or interruptions != self._interruptions
        if missed or (report and report.complete and sessions):
            oldest_ms = max(0, round(1000 * (time.time() - rules.idle_s)))
            trim = "XTRIM", self._keys.sessions, "MINID", "~", oldest_ms
            _, stored = await self._redis.batch([trim, ("XLEN", self._keys.sessions)])
            if not stored or missed:  # Redis may lack some
                sessions.publish_again(sessions.live(time.monotonic()))
            self._interruptions = interruptions
        bindings = sessions.take_unpublished()
        for start in range(0, len(bindings), BATCH_ENTRIES):
            offset_s, page = _unix_offset_s(), bindings[start : start + BATCH_ENTRIES]
            entries = [replace(binding, used_s=round(binding.used_s + offset_s, 3)) for binding in page]
            await self._add(self._keys.sessions, "session", entries, ENTRIES_PER_SESSION * rules.limit, rules.idle_s)

    async def _add(self, key: str, field: str, entries: Sequence[Report | Binding], kept: int, ttl_s: float) -> None:
        add = partial(expiring, max(1, round(1000 * ttl_s)), "XADD", key, "MAXLEN", "~", kept, "*", field)
        await self._redis.batch([add(msgspec.json.encode(entry)) for entry in entries])

    async def _listen(self) -> None:
        while True:
            try:
                await self._read()
            except REDIS_FAULTS:  # the writer reports it
                self.caught_up.set()
                await asyncio.sleep(RETRY_S)

    async def _read(self) -> None:
        """From the first session, since merging one again does no harm, and from the present load."""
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
                    self._take(dict(zip(fields[::2], fields[1::2], strict=True)))
                self._on_update()
            if all(len(entries) < BATCH_ENTRIES for _, entries in streams or ()):
                self.caught_up.set()

    def _take(self, fields: dict[bytes, bytes]) -> None:
        try:
            if entry := fields.get(b"session"):
                binding = msgspec.json.decode(entry, type=Binding)
                binding.used_s = min(binding.used_s - _unix_offset_s(), time.monotonic())
                self._placer.sessions.merge(binding, time.monotonic())
            elif entry := fields.get(b"report"):
                self._placer.replicas.apply(decode_versioned(entry, Report, REPLICAS_VERSION), time.monotonic())
        except (ValueError, RecursionError) as error:
            if not self._unreadable:
                log.warning("skipping another router's message in Redis: %s", error)
            self._unreadable = True


def _unix_offset_s() -> float:
    return time.time() - time.monotonic()
