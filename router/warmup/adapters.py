"""Keeps the fleet file's LoRA adapters loaded on as many workers as it asks for.

Every router does this, with no leader. They agree because each prefers the workers that have the adapter already, and
then the same order of workers, by rendezvous hashing. What a worker lists at `/v1/models` is all the state there is.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from ..config.schema import AdapterSpec
from ..fleet.control import CONTROL_FAULTS, Control, RefusedError, describe
from ..fleet.fleet import Fleet
from ..fleet.member import Member
from ..fleet.model_list import ask_models
from ..fleet.route import Route

log = logging.getLogger("warmroute.fleet")

INTERVAL_S = 0.5
RETRY_S = 5.0
LOAD_TIMEOUT_S = 600.0  # the engine may have to download it
LIST_TIMEOUT_S = 3.0
_FAULTS = (*CONTROL_FAULTS, RefusedError)


class AdapterStatus(Struct):
    """One adapter, as `GET /adapters` shows it."""

    name: str
    model: str
    path: str
    replicas: int  # wanted, over all the model's pools
    workers: list[str]  # the ready ones that have it
    problem: str | None


class _Failure(Struct):
    problem: str
    at_s: float


class AdapterKeeper:
    """It makes one call at a time on each worker, and leaves alone any adapter that no revision has named."""

    def __init__(self, fleet: Fleet, control: Control) -> None:
        self._fleet = fleet
        self._control = control
        self._named: set[tuple[str, str]] = set()  # the name and path of each adapter that a revision has had
        self._calls: dict[Member, asyncio.Task[None]] = {}
        self._failures: dict[tuple[Member, AdapterSpec], _Failure] = {}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._calls = {member: task for member, task in self._calls.items() if not task.done()}
                self._failures = {key: each for key, each in self._failures.items() if key[0].state == "ready"}
                for member, adapter, loads in self._due_calls():
                    if member not in self._calls and not self._is_resting(member, adapter):
                        self._calls[member] = tasks.create_task(self._call(member, adapter, loads))
                await asyncio.sleep(INTERVAL_S)

    def statuses(self) -> list[AdapterStatus]:
        routes = self._fleet.routes.values()
        return [self._status(route, adapter) for route in routes for adapter in route.plan.spec.adapters]

    def _due_calls(self) -> Iterator[tuple[Member, AdapterSpec, bool]]:
        """Each with whether it loads. A copy goes only once enough other workers have the adapter."""
        wanted = {adapter.name for route in self._fleet.routes.values() for adapter in route.plan.spec.adapters}
        for route in self._fleet.routes.values():
            self._named.update((adapter.name, adapter.path) for adapter in route.plan.spec.adapters)
            for engines in _engines_by_pool(route) if self._named else ():
                for adapter in route.plan.spec.adapters:
                    ranked = self._by_preference(engines, adapter)
                    chosen, spare = ranked[: adapter.replicas], ranked[adapter.replicas or len(ranked) :]
                    lacking = [member for member in chosen if not _has(member, adapter)]
                    yield from ((member, adapter, adapter.name not in member.adapters) for member in lacking)
                    if not lacking:
                        yield from ((member, adapter, False) for member in spare if adapter.name in member.adapters)
                for member in engines:
                    for name, path in member.adapters.items():
                        if name not in wanted and isinstance(path, str) and (name, path) in self._named:
                            yield member, AdapterSpec(name=name, path=path), False

    def _by_preference(self, engines: list[Member], adapter: AdapterSpec) -> list[Member]:
        """A worker that has just refused it comes last, so that another stands in."""
        key = xxh3_64_intdigest(adapter.name.encode())
        return sorted(
            engines, key=lambda each: (not _has(each, adapter), self._is_resting(each, adapter), each.view.rank(key))
        )

    def _is_resting(self, member: Member, adapter: AdapterSpec) -> bool:
        failure = self._failures.get((member, adapter))
        return failure is not None and time.monotonic() - failure.at_s < RETRY_S

    async def _call(self, member: Member, adapter: AdapterSpec, loads: bool) -> None:
        """The listing afterwards decides, since another router may have made the same call first."""
        problem = await self._ask(member, adapter, loads)
        with contextlib.suppress(*_FAULTS):
            listed = await ask_models(self._control, member.url, (), LIST_TIMEOUT_S)
            for rank in self._fleet.members.values() if listed.cards else ():
                if rank.url == member.url:
                    rank.note_models(listed)
            self._fleet.regroup_soon()
        if (adapter.name in member.adapters) == loads:
            self._failures.pop((member, adapter), None)
            log.info("worker %s has %s the adapter %s", member.view.id, "loaded" if loads else "unloaded", adapter.name)
            return
        problem = f"{member.view.id} did not {'load' if loads else 'unload'} it: {problem or 'its list is unchanged'}"
        if problem != getattr(self._failures.get((member, adapter)), "problem", None):
            log.warning("the adapter %s: %s", adapter.name, problem)
        self._failures[member, adapter] = _Failure(problem, time.monotonic())

    async def _ask(self, member: Member, adapter: AdapterSpec, loads: bool) -> str | None:
        """Returns why it failed, if it did."""
        routes = member.profile.adapters
        if routes is None:
            return f"{member.profile.title}'s worker has no LoRA"
        url = member.url + (routes.load_path if loads else routes.unload_path)
        body = {"lora_name": adapter.name} | ({"lora_path": adapter.path} if loads else {})
        try:
            await self._control.call("POST", url, timeout_s=LOAD_TIMEOUT_S, body=body)
        except _FAULTS as error:
            lacks_route = isinstance(error, RefusedError) and error.message == "HTTP 404"
            return f"start it with {routes.needs}" if lacks_route else describe(error)
        return None

    def _status(self, route: Route, adapter: AdapterSpec) -> AdapterStatus:
        pools = _engines_by_pool(route)
        engines = [member for pool in pools for member in pool]
        workers = sorted(member.view.id for member in engines if _has(member, adapter))
        replicas = sum(adapter.replicas or len(pool) for pool in pools if pool)
        failures = [
            self._failures[member, adapter].problem for member in engines if (member, adapter) in self._failures
        ]
        problem = None
        if len(workers) < replicas and failures:
            problem = failures[0]
        elif any(0 < len(pool) < (adapter.replicas or 0) for pool in pools):
            problem = f"a pool has fewer than {adapter.replicas} ready workers"
        return AdapterStatus(adapter.name, route.name, adapter.path, replicas, workers, problem)


def _engines_by_pool(route: Route) -> list[list[Member]]:
    """The ready engines of each pool that has traffic or is about to. One call reaches all of an engine's ranks."""
    pools = [pool for pool, share in route.shares.items() if share or pool.spec.weight]
    return [
        [each for each in pool.members if each.usable and not each.rank and each.serves(route.name)] for pool in pools
    ]


def _has(member: Member, adapter: AdapterSpec) -> bool:
    """An engine that does not list an adapter's path is taken to have the right one."""
    return adapter.name in member.adapters and member.adapters[adapter.name] in (adapter.path, None)
