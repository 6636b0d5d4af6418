"""Several pins on one router, and one pin on several routers."""

import asyncio
import json
import time

import pytest
from aiohttp import web

from router.config.schema import PoolSpec
from router.fleet.member import Member
from router.fleet.pool import Pool
from router.replication.state_file import FleetPin
from router.warmup.keep_warm import REFRESH_S
from router.warmup.pin_copies import plain_copy
from router.warmup.pin_holder import TURN_S, Turns
from router.warmup.pin_placement import PinPlacement
from router.warmup.prefiller import Prefiller
from tests.support.placing import tokenized
from tests.support.rollouts import models, pool
from tests.support.stand_in import USAGE, StandIn, live_router, until
from tests.support.virtual_redis import Replica, run_with_redis
from worker.protocol.pins import NamedPin

PREFIX = list(range(100))
COPY = plain_copy(FleetPin(NamedPin("support", prompt=PREFIX)))


@pytest.fixture
async def engine(enter, monkeypatch):
    """It never finishes a prompt that starts with `slow`."""
    monkeypatch.setattr("router.warmup.pins.INTERVAL_S", 0.05)
    monkeypatch.setattr("router.warmup.pin_holder.TURN_S", 0.05)
    engine = await enter(StandIn())

    async def answer(request):
        if (await request.json())["prompt"].startswith("slow"):
            await asyncio.Future()
        return web.json_response({"choices": [], "usage": USAGE})

    engine.answer = answer
    return engine


async def held(router):
    return {pin["name"]: pin["actual"] for pin in (await router.admin("/pins"))["pins"]}


async def test_a_slow_pin_that_is_being_added_holds_up_no_other(enter, renderer, engine, monkeypatch):
    monkeypatch.setattr("router.warmup.keep_warm.REFRESH_S", 0.1)
    router = await enter(live_router([engine], renderer))
    slow = asyncio.create_task(router.admin("/pins", {"name": "slow", "prompt": "slow"}))
    await until(lambda: engine.open_requests)
    async with asyncio.timeout(15):
        assert (await router.admin("/pins", {"name": "quick", "prompt": "quick"}))["actual"] == 1
        await until(lambda: sum(b"quick" in body for _, body in engine.received) >= 3)
        async with router.session.delete(f"{router.admin_url}/pins/quick"):
            assert await held(router) == {}
    assert not slow.done()
    slow.cancel()


async def test_a_slow_stored_pin_holds_up_no_other_and_is_given_up_when_it_is_removed(enter, renderer, engine):
    from_file = models(pool("a", engine), pins=[{"name": "first", "prompt": "quick"}])
    router = await enter(live_router([], renderer, models=from_file))
    for name in ("slow", "quick"):
        await router.app.pin_store.put(FleetPin(NamedPin(name, prompt=name, model="m")))

    async def all_but_the_slow_one():
        return await held(router) == {"first": 1, "slow": 0, "quick": 1}

    await until(all_but_the_slow_one)
    assert sum(b"slow" in body for _, body in engine.received) == 1
    async with asyncio.timeout(15), router.session.delete(f"{router.admin_url}/pins/slow"):
        await until(lambda: not engine.open_requests)


def test_quick_prefills_take_turns_and_a_slow_one_gives_its_turn_up():
    async def scenario(*_):
        turns = Turns()
        start_s = time.monotonic()

        async def prefill(duration_s):
            async with turns.take():
                began_s = time.monotonic() - start_s
                await asyncio.sleep(duration_s)
            return began_s

        began = await asyncio.gather(*map(prefill, [0.1, 600, 0.1, 0.1]))
        assert began == pytest.approx([0, 0.1, 0.1 + TURN_S, 0.2 + TURN_S], abs=0.01)

    run_with_redis(scenario)


class Keeper:
    """One router's pin placement. It stands in for its fleet of one stock engine, which notes each prefill."""

    def __init__(self, router_id, start, prefills, prefill_s):
        self.replica = Replica(router_id, start)
        self.member = Member("http://stock:1", Pool("m", PoolSpec(), lambda: None))
        self.placement = PinPlacement(self, self, Prefiller(self, self), self.replica.replicas)
        self._prefills = prefills
        self._prefill_s = prefill_s
        self._task = start(self._run())

    def stop(self):
        self._task.cancel()
        self.replica.task.cancel()

    def ready(self, _model=None):
        return [self.member]

    async def inspect(self, _path, _headers, body):
        return tokenized(json.loads(body)["prompt"])

    async def call(self, *_, **__):
        self._prefills.append(time.monotonic())
        await asyncio.sleep(self._prefill_s)
        return b'{"usage": {"prompt_tokens": 100}}'

    async def _run(self):
        await asyncio.sleep(0.2)
        while True:
            await self.placement.survey([COPY.label])
            await self.placement.place(COPY)
            await asyncio.sleep(1)

    def assert_holds(self):
        [holder] = self.placement.holders_of(COPY.label).values()
        assert holder.held[COPY.label].tokens == 100
        assert self.member.view.match(tokenized(PREFIX), time.monotonic()).tokens == 96


@pytest.mark.parametrize(("routers", "prefill_s"), [(1, 0.1), (12, 0.1), (3, 10)])
def test_a_pin_is_kept_warm_once_in_the_fleet(routers, prefill_s):
    async def scenario(_, start):
        prefills = []
        keepers = [Keeper(f"{number:02}", start, prefills, prefill_s) for number in range(routers)]
        await asyncio.sleep(1.5 * (REFRESH_S + prefill_s))
        assert len(prefills) == 2
        for keeper in keepers:
            keeper.assert_holds()

    run_with_redis(scenario)


def test_a_new_router_adopts_a_warm_pin_and_one_takes_over_from_a_dead_one():
    async def scenario(_, start):
        prefills = []
        first = Keeper("a", start, prefills, 0.1)
        await asyncio.sleep(5)
        later = [Keeper(name, start, prefills, 0.1) for name in "bcd"]
        await asyncio.sleep(3)
        for keeper in later:
            keeper.assert_holds()
        first.stop()
        await asyncio.sleep(1.9 * REFRESH_S)
        assert len(prefills) == 3 and prefills[1] - prefills[0] < REFRESH_S + 2

    run_with_redis(scenario)
