"""Keeps requests waiting for their whole model: while it scales from zero, or is held for new weights."""

import asyncio
from collections import Counter
from collections.abc import Callable, Hashable

from worker.protocol.errors import RequestError

from ..fleet.route import Route
from ..scheduling.queue import HoldQueue
from .dispatcher import Workers

POLL_S = 0.02


class ModelWaits:
    """All the requests that wait for one thing wait on one task, and go on in the order in which they came."""

    def __init__(self, workers: Workers, queue: HoldQueue) -> None:
        self._workers = workers
        self._queue = queue
        self._waiting: Counter[Hashable] = Counter()
        self._watches: dict[Hashable, asyncio.Task[None]] = {}

    def __len__(self) -> int:
        return self._waiting.total()

    def is_cold(self, model: str | None) -> bool:
        route = self._workers.route(model)
        return bool(route and route.plan.spec.wait_for_workers_s and not route.candidates(model or route.name))

    def is_held(self, model: str | None) -> bool:
        route = self._workers.route(model)
        return bool(route and route.weights.hold)

    async def wait_for_worker(self, model: str | None) -> None:
        """Raises RequestError once the time is up, or if too many wait."""
        route = self._workers.route(model)
        assert route is not None
        wait_s = route.plan.spec.wait_for_workers_s
        if not await self._wait(model, lambda: self.is_cold(model), wait_s):
            message = f"no worker became ready for the model {model or route.name!r} within {wait_s:g} s"
            raise RequestError(message, status=503, code="no_worker", headers={"Retry-After": "5"})

    async def wait_for_release(self, route: Route) -> None:
        """Likewise. It also returns when a hold aborts the requests that wait."""
        wait_s, aborts = self._queue.limits.wait_s, route.aborts
        if not await self._wait((route, aborts), lambda: bool(route.weights.hold) and route.aborts == aborts, wait_s):
            message = (
                f"the model is held for an update of its weights, and was not released within {wait_s:g} s; "
                "`warmroute weights release` ends the hold"
            )
            raise RequestError(message, status=503, code="weights_held", headers={"Retry-After": "5"})

    async def _wait(self, key: Hashable, is_blocked: Callable[[], bool], wait_s: float) -> bool:
        size = self._queue.limits.size
        if len(self) >= size:
            message = f"the router's queue is full, at {size} requests"
            raise RequestError(message, status=429, code="queue_full", headers={"Retry-After": "5"})
        if key not in self._watches or self._watches[key].done():
            self._watches[key] = asyncio.create_task(_watch(is_blocked))
        self._waiting[key] += 1
        try:
            ready, _ = await asyncio.wait([self._watches[key]], timeout=wait_s)
        finally:
            self._waiting[key] -= 1
            if not self._waiting[key]:
                del self._waiting[key]
                self._watches.pop(key).cancel()
        return bool(ready)


async def _watch(is_blocked: Callable[[], bool]) -> None:
    while is_blocked():  # noqa: ASYNC110
        await asyncio.sleep(POLL_S)
