"""Holds the requests for a model that has no ready worker, if its `wait_for_workers_s` asks for that."""

import asyncio
from collections import Counter

from worker.protocol.errors import RequestError

from ..scheduling.queue import HoldQueue
from .dispatcher import Workers

POLL_S = 0.05


class ColdStarts:
    """All the requests for one model wait on one task, and go on in the order in which they came."""

    def __init__(self, workers: Workers, queue: HoldQueue) -> None:
        self._workers = workers
        self._queue = queue
        self._waiting: Counter[str | None] = Counter()
        self._watches: dict[str | None, asyncio.Task[None]] = {}

    def __len__(self) -> int:
        return self._waiting.total()

    def is_cold(self, model: str | None) -> bool:
        route = self._workers.route(model)
        return bool(route and route.plan.spec.wait_for_workers_s and not route.candidates(model or route.name))

    async def wait(self, model: str | None) -> None:
        """Raises RequestError once the time is up, or if too many wait."""
        route, size = self._workers.route(model), self._queue.limits.size
        assert route is not None
        if len(self) >= size:
            message = f"the router's queue is full, at {size} requests"
            raise RequestError(message, status=429, code="queue_full", headers={"Retry-After": "5"})
        if model not in self._watches or self._watches[model].done():
            self._watches[model] = asyncio.create_task(self._watch(model))
        wait_s = route.plan.spec.wait_for_workers_s
        self._waiting[model] += 1
        try:
            ready, _ = await asyncio.wait([self._watches[model]], timeout=wait_s)
        finally:
            self._waiting[model] -= 1
            if not self._waiting[model]:
                del self._waiting[model]
                self._watches.pop(model).cancel()
        if not ready:
            message = f"no worker became ready for the model {model or route.name!r} within {wait_s:g} s"
            raise RequestError(message, status=503, code="no_worker", headers={"Retry-After": "5"})

    async def _watch(self, model: str | None) -> None:
        while self.is_cold(model):  # noqa: ASYNC110
            await asyncio.sleep(POLL_S)
