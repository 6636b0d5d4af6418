"""Holds a model's requests while its engines take new weights, and empties the caches before they go on.

KV from old weights gives wrong results without an error. So a hold is in the shared state, and only a release ends it.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from msgspec.structs import replace

from worker.protocol.errors import RequestError

from ..fleet.fleet import Fleet
from ..fleet.route import Route
from ..fleet.weights import UNKNOWN_VERSION, Hold, Weights
from ..replication.revisions import State
from ..scheduling.replicas import Replicas
from .controller import Controller
from .engine_calls import EngineCalls, Failures
from .hold_keeper import HELD_INTERVAL_S, HoldKeeper

TIMEOUT_S = 600.0
MAX_VERSION_CHARS = 128


class WeightUpdates:
    """Each method raises RequestError, or returns the reply of its route.

    With `must_last`, a change that neither Redis nor a state file can keep is refused.
    """

    def __init__(
        self,
        fleet: Fleet,
        controller: Controller,
        keeper: HoldKeeper,
        replicas: Replicas,
        calls: EngineCalls,
        must_last: bool,
    ) -> None:
        self._fleet = fleet
        self._controller = controller
        self._keeper = keeper
        self._replicas = replicas
        self._calls = calls
        self._must_last = must_last
        self._updating: set[str] = set()  # the models that this router is updating now

    def report(self) -> list[dict[str, Any]]:
        return [_report(route) for route in self._fleet.routes.values()]

    async def hold(self, model: str | None, aborts: bool, timeout_s: float) -> dict[str, Any]:
        route = self._route(model)
        await self._wait_until_idle(route, await self._take_hold(route, aborts, None), timeout_s)
        return _report(route)

    async def release(self, model: str | None, version: str | None, resets: bool = True) -> dict[str, Any]:
        """Without a hold it takes one first, so it is safe to repeat."""
        route = self._route(model)
        check_version(version)
        async with self._updating_alone(route, False, TIMEOUT_S) as hold:
            return await self._release(route, hold, version, {}, resets)

    async def update(
        self, model: str | None, version: str, aborts: bool, path: str, body: object, timeout_s: float
    ) -> dict[str, Any]:
        route = self._route(model)
        check_version(version)
        async with self._updating_alone(route, aborts, timeout_s) as hold:
            failures = await self._calls.call(list(route.members), path, body, timeout_s)
            return await self._release(route, hold, version, failures)

    async def reset_caches(self, model: str | None) -> dict[str, Any]:
        route = self._route(model)
        failures = await self._calls.reset(list(route.members))
        await self._change(route, lambda weights: replace(weights, resets=weights.resets + 1), must_last=False)
        if failures:
            raise _engine_error("these engines did not reset their caches", route, failures)
        return {"model": route.name or None, "workers": sorted(member.view.id for member in route.members)}

    @contextlib.asynccontextmanager
    async def _updating_alone(self, route: Route, aborts: bool, timeout_s: float) -> AsyncIterator[Hold]:
        """If the block fails or is cancelled, the hold stays, and another call may take it over."""
        if route.name in self._updating:
            raise _update_running()
        self._updating.add(route.name)
        try:
            hold = await self._take_hold(route, aborts, self._replicas.id)
            try:
                await self._wait_until_idle(route, hold, timeout_s)
                yield hold
            finally:
                await asyncio.shield(self._give_up(route, hold))
        finally:
            self._updating.discard(route.name)

    async def _take_hold(self, route: Route, aborts: bool, updater: str | None) -> Hold:
        hold = Hold(secrets.token_hex(8), time.time(), aborts, updater)

        def step(weights: Weights) -> Weights:
            other = weights.hold.updater if weights.hold else None
            runs_elsewhere = other is not None and other != self._replicas.id and other in self._replicas
            if runs_elsewhere or (updater is None and route.name in self._updating):
                raise _update_running()
            return replace(weights, hold=replace(hold, since=(weights.hold or hold).since))

        await self._change(route, step)
        return hold

    async def _give_up(self, route: Route, hold: Hold) -> None:
        def step(weights: Weights) -> Weights:
            if weights.hold is None or weights.hold.id != hold.id:
                return weights
            return replace(weights, hold=replace(weights.hold, updater=None))

        with contextlib.suppress(RequestError):
            await self._change(route, step)

    async def _wait_until_idle(self, route: Route, hold: Hold, timeout_s: float) -> None:
        until_s = time.monotonic() + timeout_s
        while obstacle := self._obstacle(route, hold):
            if route.weights.hold is None:
                raise RequestError("another call has released the hold", status=409, code="hold_released")
            hold = route.weights.hold  # a later call may have renewed it
            if time.monotonic() > until_s:
                message = (
                    f"after {timeout_s:g} s, {obstacle}. The hold stands: ask for it again, with mode abort if need "
                    "be, or release it"
                )
                raise RequestError(message, status=504, code="hold_timeout")
            await asyncio.sleep(HELD_INTERVAL_S)

    def _obstacle(self, route: Route, hold: Hold) -> str | None:
        self._keeper.settle()
        if self._replicas.is_alone is None:
            return "this router has yet to hear whether there are others"
        if routers := self._replicas.unsettled_routers(hold.id):
            return f"{len(routers)} router(s) still have requests running, or have not confirmed the hold"
        for member in route.members:
            load = member.view.reported
            if member.view.kv_cache.current and member.state != "down" and (load.running or load.waiting):
                return f"the worker {member.view.id} still reports requests"
        return None

    async def _release(
        self, route: Route, hold: Hold, version: str | None, failures: Failures, resets: bool = True
    ) -> dict[str, Any]:
        members = [member for member in route.members if member.url not in failures]
        if resets:
            failures = failures | await self._calls.reset(members)
        sound = {member.url: member.own_epoch for member in members if member.url not in failures}
        if not sound:
            summary = "no engine can go on, so the hold stands; for unchanged weights, release it with --no-reset"
            raise _engine_error(summary, route, failures)

        def step(weights: Weights) -> Weights:
            if weights.hold is None or weights.hold.id != hold.id:
                raise _update_running()
            holders = sound
            if version is None:  # nothing says that an engine which lacked the weights has them now
                holders = {url: epoch for url, epoch in weights.holders.items() if url in sound}
            return Weights(route.name, version or weights.version, None, holders, failures, weights.resets + resets)

        await self._change(route, step)
        if failures:
            raise _engine_error("requests go on, but not to these engines", route, failures)
        return _report(route)

    async def _change(self, route: Route, step: Callable[[Weights], Weights], must_last: bool = True) -> None:
        def change(state: State) -> State:
            own = next((each for each in state.weights if each.model == route.name), Weights(route.name))
            others = (each for each in state.weights if each is not own and each.model in self._fleet.routes)
            return replace(state, weights=tuple(sorted((*others, step(own)), key=lambda each: each.model)))

        await self._controller.change(change, must_last=must_last and self._must_last)

    def _route(self, model: str | None) -> Route:
        catalog = self._fleet.catalog()
        catalog.require_model(model)
        route = self._fleet.route(catalog.aliases.get(model or "", model))
        if route is None or (model and catalog.names and model not in catalog.names):
            message = f"`model` cannot be {(model or '')[:200]!r}: name one of {', '.join(sorted(catalog.names))}"
            raise RequestError(message, status=404, code="model_not_found", param="model")
        if catalog.choices and not route.name:
            message = "these workers serve several models, which only a fleet file keeps apart: start it with --config"
            raise RequestError(message, status=409, param="model")
        return route


def check_version(version: str | None) -> None:
    """It goes into a header."""
    if version is None:
        return
    is_text = isinstance(version, str) and version.isascii() and version.isprintable() and version == version.strip()
    if not (is_text and 0 < len(version) <= MAX_VERSION_CHARS) or version == UNKNOWN_VERSION:
        message = f"`version` must be 1 to {MAX_VERSION_CHARS} printable ASCII characters, and not {UNKNOWN_VERSION!r}"
        raise RequestError(message, param="version")


def _report(route: Route) -> dict[str, Any]:
    weights = route.weights
    return {
        "model": route.name or None,
        "version": weights.version,
        "held": weights.hold is not None,
        "held_since": weights.hold.since if weights.hold else None,
        "failed": {member.view.id: member.weights.failure for member in route.members if member.weights.failure},
        "unknown": sorted(member.view.id for member in route.members if member.weights.version == UNKNOWN_VERSION),
    }


def _update_running() -> RequestError:
    return RequestError("another update of this model's weights is running", status=409, code="update_running")


def _engine_error(summary: str, route: Route, failures: Failures) -> RequestError:
    """Engines that failed alike are named together."""
    names = {member.url: member.view.id for member in route.members}
    by_reason: dict[str, list[str]] = {}
    for url, reason in sorted(failures.items()):
        by_reason.setdefault(reason, []).append(names.get(url, url))
    named = "; ".join(f"{', '.join(ids)}: {reason}" for reason, ids in by_reason.items())
    return RequestError(f"{summary}. {named or 'The model has no worker'}", status=502, code="engine_failed")
