"""Carries load and sessions between routers, through two Redis streams. No request waits for it."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from worker.protocol.redis_layout import PREFIX, REDIS_FAULTS

from ..placement.placer import Placer
from ..placement.replicas import HEARTBEAT_S, LAPSE_S, REPLICAS_VERSION, Report
from ..placement.sessions import Binding
from .control import describe
from .leases import Leases

log = logging.getLogger("warmroute.fleet")

LOAD_KEY, SESSIONS_KEY = f"{PREFIX}:{{routers}}:load", f"{PREFIX}:{{routers}}:sessions"
KEPT_REPORTS = 1024
ENTRIES_PER_SESSION = 4
BATCH_ENTRIES = 512
GATHER_S = 0.005  # between two writes
RETRY_S = 0.5
READ_WAIT_MS = 500


class Peers:
    """Sessions stay in their stream until they idle out, so a router that starts later reads them all."""

    def __init__(self, placer: Placer, leases: Leases, on_heard: Callable[[], None]) -> None:
        self.problem: str | None = None
        self.caught_up = asyncio.Event()  # with the sessions, or else it has failed to
        self.on_news: Callable[[Report | Binding], None] | None = None
        self._passed_on: deque[Report] = deque(maxlen=KEPT_REPORTS)
        self._placer = placer
        self._redis = leases.redis
        self._on_heard = on_heard
        self._news = asyncio.Event()
        self._unreadable = False
        placer.replicas.on_change = self._news.set

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._tell())
            tasks.create_task(self._listen())

    def pass_on(self, reports: list[Report], bindings: list[Binding]) -> None:
        """From this router's other processes."""
        self._passed_on += reports
        self._placer.sessions.tell_again(bindings)
        self._news.set()

    async def _tell(self) -> None:
        while True:
            self._news.clear()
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
                    await self._news.wait()

    async def _write(self) -> None:
        sessions, rules = self._placer.sessions, self._placer.sessions.rules
        report = self._placer.replicas.report(time.monotonic())
        async with self._redis.pipeline(transaction=False) as pipe:
            while self._passed_on:
                pipe.xadd(LOAD_KEY, {"report": msgspec.json.encode(self._passed_on.popleft())}, maxlen=KEPT_REPORTS)
            if report:
                pipe.xadd(LOAD_KEY, {"report": msgspec.json.encode(report)}, maxlen=KEPT_REPORTS)
                pipe.pexpire(LOAD_KEY, round(2000 * LAPSE_S))
            if self.problem or (report and report.complete and sessions):
                pipe.xtrim(SESSIONS_KEY, minid=max(0, round(1000 * (time.time() - rules.idle_s))))
                pipe.xlen(SESSIONS_KEY)
                if not (await pipe.execute())[-1] or self.problem:  # Redis has lost them, or missed some
                    sessions.tell_again(sessions.live(time.monotonic()))
            bindings = sessions.take_untold()
            for binding in bindings:
                entry = msgspec.json.encode(replace(binding, used_s=round(binding.used_s + _unix_offset_s(), 3)))
                pipe.xadd(SESSIONS_KEY, {"session": entry}, maxlen=ENTRIES_PER_SESSION * rules.limit)
                if len(pipe) >= BATCH_ENTRIES:
                    await pipe.execute()
            if bindings:
                pipe.pexpire(SESSIONS_KEY, max(1, round(1000 * rules.idle_s)))
            await pipe.execute()

    async def _listen(self) -> None:
        while True:
            try:
                await self._read()
            except REDIS_FAULTS:  # the writer reports it
                self.caught_up.set()
                await asyncio.sleep(RETRY_S)

    async def _read(self) -> None:
        """From the first session, since merging one again does no harm, and from the present load."""
        seconds, _ = await self._redis.time()
        after: Any = {LOAD_KEY: f"{(seconds - round(HEARTBEAT_S)) * 1000}-0", SESSIONS_KEY: "0-0"}
        while True:
            wait_ms = READ_WAIT_MS if self.caught_up.is_set() else None
            streams: Any = await self._redis.xread(after, count=BATCH_ENTRIES, block=wait_ms)
            for key, entries in streams or ():
                after[key.decode()] = entries[-1][0]
                for _, fields in entries:
                    self._take(fields)
                self._on_heard()
            if all(len(entries) < BATCH_ENTRIES for _, entries in streams or ()):
                self.caught_up.set()

    def _take(self, fields: dict[bytes, bytes]) -> None:
        try:
            if entry := fields.get(b"session"):
                binding = msgspec.json.decode(entry, type=Binding)
                binding.used_s = min(binding.used_s - _unix_offset_s(), time.monotonic())
                self._placer.sessions.merge(binding, time.monotonic())
                self._announce(binding)
            elif entry := fields.get(b"report"):
                report = msgspec.json.decode(entry, type=Report)
                if report.version != REPLICAS_VERSION:
                    raise ValueError(f"it has format version {report.version}; this release reads {REPLICAS_VERSION}")
                if report.router_id.partition("/")[0] != self._placer.replicas.id:
                    self._placer.replicas.hear(report, time.monotonic())
                    self._announce(report)
        except (ValueError, RecursionError) as error:
            if not self._unreadable:
                log.warning("skipping another router's message in Redis: %s", error)
            self._unreadable = True

    def _announce(self, news: Report | Binding) -> None:
        if self.on_news:
            self.on_news(news)


def _unix_offset_s() -> float:
    return time.time() - time.monotonic()
