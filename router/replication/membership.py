"""Keeps a router out of another fleet's state in Redis.

Two fleets that are given the same Redis and no names would share revisions, pins and drains. So before a router without
a fleet name reads or writes any of them, it checks that they are its own fleet's.
"""

import asyncio
import contextlib
from pathlib import Path

from xxhash import xxh3_64_intdigest

from worker.net.redis_link import RedisLink, script
from worker.protocol.errors import SetupError
from worker.protocol.versioned import decode_versioned

from ..config.schema import ModelSpec, PoolSpec
from ..scheduling.replicas import HEARTBEAT_S, REPLICAS_VERSION, Report
from .revisions import STATE_VERSION, Models, State
from .state_file import SavedPins, StateFile
from .state_folder import path_digest

SHARED_SOURCES = 32
LISTEN_S = 2 * HEARTBEAT_S
REMEDY = "give this fleet a name of its own with --fleet NAME, on its workers and sidecars too"


class Membership:
    """Checks once that the state in Redis is this router's fleet's, and notes that Redis in the state file.

    `named` is true if the operator gave `--fleet`. The state under that name is then trusted without a check.
    """

    def __init__(
        self, redis: RedisLink, file: StateFile, models: Models, fleet_file: Path | None, *, named: bool
    ) -> None:
        self._joined = False
        self._redis = redis
        self._file = file
        self._models = models
        self._fleet_file = fleet_file
        self._named = named
        self._address = f"{redis.url.shown} {redis.url.server_options['db']} {redis.keys.prefix}"
        self._lock = asyncio.Lock()

    async def check(self) -> None:
        """Raises SetupError for another fleet's Redis, and Redis's own faults if it cannot tell yet."""
        async with self._lock:
            if not self._joined:
                await self._join()
                self._joined = True

    async def _join(self) -> None:
        keys = self._redis.keys
        encoded = await self._redis.call("HGET", keys.rollout, "state")
        if not self._named:
            await self._refuse_another_fleet(_readable(encoded))
        is_new_here = self._file.saved.redis != self._address
        if is_new_here and (encoded or await self._redis.call("EXISTS", keys.pins)):
            # Revisions and pins from another Redis, or from running without one, must not replace the fleet's.
            await self._file.keep(redis=self._address, revisions=State(), pins=SavedPins())
        else:
            await self._file.keep(redis=self._address)

    async def _refuse_another_fleet(self, state: State) -> None:
        where = f"Redis at {self._redis.url.shown}"
        if self._fleet_file and state.stable:
            if _ever_served(state) & (_served(self._models) | _ever_served(self._file.saved.revisions)):
                return
            same_path = state.file_path in (None, path_digest(self._fleet_file))
            if same_path and not await self._live_reports():
                return  # every router of the fleet has stopped, and its file was rewritten
            names = ", ".join(model.name for model in state.stable.models)
            raise SetupError(
                f"{where} holds another fleet, which serves {names} and shares no pool with this file: {REMEDY}. "
                "If this file is that fleet's next revision, use --fleet default"
            )
        ours = source_digests(self._models)
        if not ours or not _all_differ(await self._recent_reports(), ours):
            return
        if _all_differ(await self._live_reports(), ours):
            raise SetupError(
                f"{where} is in use by routers that have none of these workers: {REMEDY}. "
                "If they are one fleet, use --fleet default"
            )

    async def _recent_reports(self) -> list[Report]:
        return await self._reports_after(await self._now_ms() - round(1000 * LISTEN_S))

    async def _live_reports(self) -> list[Report]:
        """A router that has just died has recent reports too, so this waits for new ones."""
        if not await self._recent_reports():
            return []
        start_ms = await self._now_ms()
        await asyncio.sleep(LISTEN_S)
        return await self._reports_after(start_ms)

    async def _now_ms(self) -> int:
        seconds, microseconds = await self._redis.call(*script("return redis.call('TIME')", [self._redis.keys.load]))
        return int(seconds) * 1000 + int(microseconds) // 1000

    async def _reports_after(self, start_ms: int) -> list[Report]:
        streams = await self._redis.call("XREAD", "STREAMS", self._redis.keys.load, f"{start_ms}-0")
        if not streams:
            return []
        [(_, entries)] = streams
        reports = []
        for _, fields in entries:
            entry = dict(zip(fields[::2], fields[1::2], strict=True))
            with contextlib.suppress(ValueError):
                reports.append(decode_versioned(entry.get(b"report", b""), Report, REPLICAS_VERSION))
        return [report for report in reports if report.complete]


def source_digests(models: Models) -> list[int]:
    """A sample of where a router finds its workers. Routers with much in common share some of the smallest digests.

    It is empty for a router that serves whichever workers have a lease, since those may be anyone's.
    """
    pools = [pool for model in models for pool in model.pools]
    if any(pool.leases is not None for pool in pools):
        return []
    digests = {xxh3_64_intdigest(source.encode()) >> 16 for pool in pools for source in _sources(pool)}
    return sorted(digests)[:SHARED_SOURCES]


def _all_differ(reports: list[Report], ours: list[int]) -> bool:
    """Whether other routers report, and none of them has any of our worker sources."""
    return bool(reports) and all(report.sources and set(report.sources).isdisjoint(ours) for report in reports)


def _ever_served(state: State) -> set[tuple[str, str]]:
    """The (model, worker source) pairs of every revision that `state` still holds."""
    target = state.rollout.target if state.rollout else None
    revisions = [state.stable, state.previous, target]
    return {pair for revision in revisions if revision for pair in _served(revision.models)}


def _served(models: tuple[ModelSpec, ...]) -> set[tuple[str, str]]:
    return {(model.name, source) for model in models for pool in model.pools for source in _sources(pool)}


def _sources(pool: PoolSpec) -> list[str]:
    if pool.dns:
        return [f"dns {pool.dns.name} {pool.dns.port}"]
    if pool.kubernetes:
        return [f"service {pool.kubernetes.namespace} {pool.kubernetes.service or pool.kubernetes.inference_pool}"]
    if pool.leases is not None:
        return [f"leases {pool.leases.id_prefix}"]
    return [f"local {pool.source}"] if pool.local else list(pool.urls or ())


def _readable(encoded: bytes | None) -> State:
    """A state in an unknown format counts as empty here. `RolloutStore` reports it, and never overwrites it."""
    try:
        return decode_versioned(encoded, State, STATE_VERSION) if encoded else State()
    except ValueError:
        return State()
