"""Carries load and sessions between routers, through two Redis streams. No request waits for it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from worker.net.redis_link import REDIS_FAULTS, Command, expiring, script
from worker.protocol.versioned import decode_versioned

from ..fleet.control import describe
from ..fleet.feeds.leases import Leases
from ..scheduling.placer import Placer
from ..scheduling.replicas import HEARTBEAT_S, LAPSE_S, REPLICAS_VERSION, Report
from ..scheduling.sessions import Binding
from .missing_sessions import MissingSessions

log = logging.getLogger("warmroute.fleet")

KEPT_REPORTS = 1024
ENTRIES_PER_SESSION = 4
BATCH_ENTRIES = 512
MIN_WRITE_INTERVAL_S = 0.005  # changes within this time go out together
RETRY_S = 0.5
READ_WAIT_MS = 500
MAX_WARNINGS = 64

_TIME = "return redis.call('TIME')"  # as a script with a key, so that a cluster asks the server that has the stream
_LAST_SEQUENCE = 2**64 - 1

Entry = list[Any]  # of a stream: its id, and its fields' names and values in turn


class Peers:
    """Publishes this router's load reports and session bindings, and applies those of the other routers.

    Sessions stay in their stream until they idle out, so a router that starts later reads them all. A router
    notices that the stream has lost entries when one that it has read is gone, and not from a fault of the link.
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
        self._warnings: set[str] = set()
        self._missing = MissingSessions(placer.sessions, placer.replicas)
        self._last_read: Entry | None = None  # of the sessions' stream
        self._last_checked: Entry | None = None  # an earlier one, since a stream that was emptied may be filling again
        placer.replicas.note_not_listening()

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
        if self.problem or (report and report.complete):
            await self._tend_sessions()
        await self._publish_sessions()

    async def _tend_sessions(self) -> None:
        """Trims idle sessions from the stream, and marks for publishing those that it lacks."""
        sessions = self._placer.sessions
        if sessions:
            oldest_ms = max(0, round(1000 * (time.time() - sessions.rules.idle_s)))
            await self._redis.call("XTRIM", self._keys.sessions, "MINID", "~", oldest_ms)
        sessions.publish_again(self._missing.take_due(time.monotonic()))

    async def _publish_sessions(self) -> None:
        sessions = self._placer.sessions
        kept = ENTRIES_PER_SESSION * sessions.rules.limit
        bindings = sessions.take_unpublished()
        for start in range(0, len(bindings), BATCH_ENTRIES):
            offset_s = _unix_offset_s()
            batch = bindings[start : start + BATCH_ENTRIES]
            entries = [replace(binding, used_s=round(binding.used_s + offset_s, 3)) for binding in batch]
            self._missing.expect(batch, time.monotonic())
            try:
                await self._add(self._keys.sessions, "session", entries, kept, sessions.rules.idle_s)
            except REDIS_FAULTS:  # this batch may have been written, which reading the stream will show
                sessions.publish_again(bindings[start + BATCH_ENTRIES :])
                raise

    async def _add(self, key: str, field: str, entries: Sequence[Report | Binding], kept: int, ttl_s: float) -> None:
        add = partial(expiring, max(1, round(1000 * ttl_s)), "XADD", key, "MAXLEN", "~", kept, "*", field)
        await self._redis.batch([add(msgspec.json.encode(entry)) for entry in entries])

    async def _listen(self) -> None:
        while True:
            try:
                await self._read()
                self._note_not_listening()
            except REDIS_FAULTS:  # `_publish` logs it
                self._note_not_listening()
                self.caught_up.set()
                await asyncio.sleep(RETRY_S)

    def _note_not_listening(self) -> None:
        self._missing.note_not_listening()
        self._placer.replicas.note_not_listening()

    async def _read(self) -> None:
        """Reads until the link is interrupted: the sessions that it has not read yet, and only fresh load."""
        keys = self._keys
        interruptions = self._redis.interruptions
        seconds, _ = await self._redis.call(*script(_TIME, [keys.load]))
        load_id = f"{(int(seconds) - round(HEARTBEAT_S)) * 1000}-0".encode()
        check_due_s = 0.0
        while True:
            if time.monotonic() >= check_due_s:
                await self._check_for_loss()
                check_due_s = time.monotonic() + HEARTBEAT_S
            wait: Command = ("BLOCK", READ_WAIT_MS) if self.caught_up.is_set() else ()
            session_id = self._last_read[0] if self._last_read else b"0-0"
            positions = ("STREAMS", keys.load, keys.sessions, load_id, session_id)
            streams = dict(await self._redis.call("XREAD", "COUNT", BATCH_ENTRIES, *wait, *positions) or ())
            if interruptions != self._redis.interruptions:  # the reply may be from another copy of the streams
                return
            reports = streams.get(keys.load.encode(), [])
            if reports:
                load_id = reports[-1][0]
            self._apply_page(reports, streams.get(keys.sessions.encode(), []))

    async def _check_for_loss(self) -> None:
        """If entries that were read are gone, the stream is read from its start. Merging one twice is harmless."""
        if not (self._last_read and self._last_checked):
            return
        known = [self._last_checked, self._last_read]
        commands = [("XREAD", "COUNT", 1, "STREAMS", self._keys.sessions, _id_before(each[0])) for each in known]
        found = [reply[0][1][0] if reply else None for reply in await self._redis.batch(commands)]
        if found != known:
            self._last_read = None
            self._missing.note_loss(time.monotonic())
        self._last_checked = self._last_read

    def _apply_page(self, reports: list[Entry], sessions: list[Entry]) -> None:
        for _, fields in (*reports, *sessions):
            self._apply(dict(zip(fields[::2], fields[1::2], strict=True)))
        if sessions:
            self._last_read = sessions[-1]
            self._last_checked = self._last_checked or sessions[-1]
        if reports or sessions:
            self._on_update()
        now_s = time.monotonic()
        self._placer.replicas.note_listening(now_s)
        self._missing.note_page(len(sessions) < BATCH_ENTRIES, now_s)
        if max(len(reports), len(sessions)) < BATCH_ENTRIES:
            self.caught_up.set()

    def _apply(self, fields: dict[bytes, bytes]) -> None:
        try:
            if entry := fields.get(b"session"):
                binding = msgspec.json.decode(entry, type=Binding)
                binding.used_s = min(binding.used_s - _unix_offset_s(), time.monotonic())
                self._missing.note_entry(binding)
                self._placer.sessions.merge(binding, time.monotonic())
            elif entry := fields.get(b"report"):
                self._placer.replicas.apply(decode_versioned(entry, Report, REPLICAS_VERSION), time.monotonic())
        except (ValueError, RecursionError) as error:
            if str(error) not in self._warnings and len(self._warnings) < MAX_WARNINGS:
                self._warnings.add(str(error))
                kind = "session" if fields.get(b"session") else "load report"
                log.warning("skipping another router's %s in Redis: %s", kind, error)


def _id_before(entry_id: bytes) -> str:
    """XREAD gives the entries after an id. XRANGE would do, but the documented ACL does not allow it."""
    milliseconds, sequence = map(int, entry_id.split(b"-"))
    return f"{milliseconds}-{sequence - 1}" if sequence else f"{milliseconds - 1}-{_LAST_SEQUENCE}"


def _unix_offset_s() -> float:
    """Add it to a monotonic time to get a Unix time, which other routers can read."""
    return time.time() - time.monotonic()
