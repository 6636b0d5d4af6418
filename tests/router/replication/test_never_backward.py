"""What an operator has confirmed stays, whatever Redis and the other routers do meanwhile."""

import asyncio
import itertools
import secrets

import pytest

from router.replication.pin_store import PinStore
from router.replication.state_file import FleetPin
from tests.support.rollouts import models, pool
from tests.support.stand_in import StandIn, live_router, until
from worker.net import redis_link
from worker.net.redis_link import RedisLink
from worker.protocol.pins import NamedPin


@pytest.fixture
async def link(redis):
    link = RedisLink(redis.url)
    yield link
    await link.aclose()


@pytest.fixture
async def files(enter):
    """An older fleet file, and a newer one that moves no traffic, so that its rollout is complete at once."""
    workers = [await enter(StandIn()) for _ in range(2)]
    return models(pool("a", workers[0])), models(pool("a", *workers))


async def test_a_router_that_starts_with_an_old_file_while_redis_is_frozen_changes_nothing(
    enter, redis, renderer, files, monkeypatch
):
    monkeypatch.setattr(redis_link, "TIMEOUT_S", 0.6)
    old, new = files
    running = await enter(live_router([], renderer, models=old, redis_url=redis.url))
    running.app.controller.file_changed(new)
    await until(lambda: running.app.revisions.state.stable.number == 2)
    redis.freeze()
    late = await enter(live_router([], renderer, models=old, redis_url=redis.url))
    redis.thaw()
    await late.app.controller.tick()  # before it can have heard the other
    await until(lambda: late.app.placer.replicas.is_alone is False)
    for router in (late, running):
        await router.app.controller.tick()
        assert router.app.revisions.state.stable.models == new


@pytest.mark.slow
async def test_a_router_that_is_alone_returns_to_an_old_file(redis, renderer, files):
    old, new = files
    async with live_router([], renderer, models=old, redis_url=redis.url) as router:
        router.app.controller.file_changed(new)
        await until(lambda: router.app.revisions.state.stable.number == 2)
    await until(lambda: not redis.client.keys("*:load"))
    async with live_router([], renderer, models=old, redis_url=redis.url) as router:
        await until(lambda: router.app.revisions.state.stable.number == 3)


def pin(name):
    return FleetPin(NamedPin(name, prompt="text"), id=secrets.token_hex(8))


@pytest.mark.parametrize("others", [[], ["kept"]])
async def test_a_removed_pin_stays_removed_whoever_fills_an_emptied_redis_first(redis, link, others):
    for order in itertools.permutations(range(3)):
        redis.client.flushall()
        stores = [PinStore(link) for _ in range(3)]
        for name in ("removed", *others):
            await stores[0].put(pin(name))
        await asyncio.gather(*(store.refresh() for store in stores))
        await stores[0].delete("removed")
        redis.client.flushall()
        for number in order * 2:
            await stores[number].refresh()
        assert [list(store.pins) for store in stores] == [others] * 3


@pytest.mark.parametrize("knows_the_pin", [True, False])
async def test_a_removed_pin_stays_removed_if_another_change_comes_before_the_loss_is_noticed(
    redis, link, knows_the_pin
):
    remover, behind, newcomer = (PinStore(link) for _ in range(3))
    await remover.put(pin("removed"))
    await behind.refresh()
    await remover.delete("removed")
    redis.client.flushall()
    await (behind if knows_the_pin else newcomer).put(pin("added"))
    for store in (behind, remover, behind):
        await store.refresh()
    assert (list(remover.pins), list(behind.pins)) == (["added"], ["added"])
    await behind.put(pin("removed"))
    await remover.refresh()
    assert sorted(remover.pins) == ["added", "removed"]
