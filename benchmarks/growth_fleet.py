"""How the fleet's bookkeeping grows with adapters and with models. Each row takes a scale, and gives CPU seconds."""

import asyncio
import contextlib
import gc
import ssl
import time
from collections.abc import AsyncIterator, Callable, Mapping

import msgspec

from router.config.schema import ModelSpec, PoolSpec
from router.fleet.control import Control, RefusedError
from router.fleet.fleet import Fleet
from router.fleet.model_list import ask_models
from router.fleet.pools import Pools
from router.fleet.route import ModelPlan
from router.fleet.runner import FleetRunner
from router.fleet.transitions import transitions
from router.scheduling.placer import Placer

ROUNDS = 10


class _Engines(Control):
    """Answers the router's own calls without a socket. A worker's URL has its model as its path."""

    def __init__(self, adapters: int) -> None:
        super().__init__(None, None, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), may_tokenize=False)
        self._adapters = [{"id": f"adapter-{n}", "parent": "base", "root": f"/weights/{n}"} for n in range(adapters)]

    async def call(
        self, method: str, url: str, *, timeout_s: float, body: object = None, headers: Mapping[str, str] | None = None
    ) -> bytes:
        if url.endswith("/health"):
            return b"{}"
        if not url.endswith("/v1/models"):
            raise RefusedError(404, b"")
        return msgspec.json.encode({"data": [{"id": url.split("/")[3], "owned_by": "vllm"}, *self._adapters]})


@contextlib.asynccontextmanager
async def _ready_fleet(models: int, workers_each: int, engines: _Engines) -> AsyncIterator[Fleet]:
    async def warm(_: object) -> None:
        pass

    plans = []
    for number in range(models):
        ports = range(1 + number * workers_each, 1 + (number + 1) * workers_each)
        pool = PoolSpec(urls=tuple(f"http://127.0.0.1:{port}/model-{number}" for port in ports))
        spec = ModelSpec(name=f"model-{number}", pools=(pool,))
        plans.append(ModelPlan(spec, transitions(None, spec)))
    placer = Placer("cache_aware")
    fleet = Fleet(placer)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(engines.close)
        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        runner = FleetRunner(
            fleet, placer, engines, None, Pools(None, "engine", False, None), tasks, warm, lambda *_: None
        )
        stack.callback(runner.close)
        await runner.configure(plans, set())
        while not runner.has_settled:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        fleet.regroup()
        gc.collect()
        gc.freeze()  # or a pass over all that was built would fall into some timings and not others
        stack.callback(gc.unfreeze)
        yield fleet


async def _list_adapters(adapters: int) -> float:
    engines = _Engines(adapters)
    async with _ready_fleet(1, 4, engines) as fleet:
        started_s = time.process_time()
        for _ in range(ROUNDS):
            for member in fleet.members.values():
                member.note_models(await ask_models(engines, member.url, (), 1.0))
                member.refresh_view()
            fleet.regroup()
            assert len(fleet.model_cards()) == 1 + adapters
        return time.process_time() - started_s


async def _fail_all(models: int, workers_each: int) -> float:
    async with _ready_fleet(models, workers_each, _Engines(0)) as fleet:
        started_s = time.process_time()
        for _ in range(ROUNDS):
            for member in fleet.members.values():
                fleet.report_unreachable(member.view, "connection refused")
            fleet.regroup()
            assert not fleet.ready()
            for member in fleet.members.values():
                member.note_check_passed()
            fleet.regroup()
        return time.process_time() - started_s


def adapters(scale: int) -> float:
    """Four engines list 200 LoRA adapters for each unit of scale, and a client asks for `/v1/models`."""
    return asyncio.run(_list_adapters(200 * scale))


def models_going_down(scale: int) -> float:
    """100 models for each unit of scale have one worker each, and all go down."""
    return asyncio.run(_fail_all(100 * scale, 1))


def workers_going_down(scale: int) -> float:
    """One model has 100 workers for each unit of scale, and all go down."""
    return asyncio.run(_fail_all(1, 100 * scale))


ROWS: dict[str, Callable[[int], float]] = {
    "LoRA adapters on four engines": adapters,
    "models that all go down": models_going_down,
    "workers of one model that all go down": workers_going_down,
}
