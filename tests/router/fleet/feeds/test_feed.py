"""A worker's feed, through a real Redis and over HTTP, to a router's index."""

import asyncio

import pytest

from router.fleet.feeds.redis_reader import read_snapshot
from router.fleet.feeds.sync import FeedSync
from tests.support.index_owner import Owner
from tests.support.publishing import NAME, Publisher, agrees, writing
from tests.support.stand_in import live_router, until
from worker.net.redis_link import RedisLink
from worker.protocol.feed import Tier
from worker.protocol.redis_layout import FleetKeys, feed_name

KEYS = FleetKeys().feed(feed_name(NAME))


async def test_a_reader_gets_a_true_copy_while_the_sets_change(enter, redis):
    worker = await enter(Publisher())
    worker.churn(40_000)
    await enter(writing(redis.url, worker.feed))
    await until(lambda: redis.client.exists(KEYS.blocks))
    client = RedisLink(redis.url)
    states = {}
    owner = Owner()
    sync = FeedSync(owner)
    loading = asyncio.create_task(read_snapshot(client, KEYS, worker.feed.log.epoch, sync))
    while not loading.done():
        await asyncio.sleep(0)
        states[worker.feed.log.seq] = set(worker.tiers)
        worker.churn(20)
        await asyncio.sleep(0.001)
    sync.finish_snapshot(loading.result())
    index = owner.index
    assert index.seq > min(states) and set(index.tiers) == states[index.seq]
    await client.aclose()


@pytest.mark.parametrize("damage", ["trim", "delete", "garbage", "read_only"])
async def test_the_index_heals_after_damage_in_redis(enter, redis, renderer, damage):
    worker = await enter(Publisher())
    worker.churn()
    await enter(writing(redis.url, worker.feed))
    router = await enter(live_router([], renderer, redis_url=redis.url))
    await agrees(router, worker, "redis")
    if damage == "read_only":
        redis.client.config_set("min-replicas-to-write", 1)
        worker.churn()
        await agrees(router, worker, "http")
        redis.client.config_set("min-replicas-to-write", 0)
    elif damage == "delete":
        redis.client.delete(KEYS.blocks)
    elif damage == "garbage":
        redis.client.xadd(KEYS.changes, {"change": "{"}, id=f"{worker.feed.log.seq}-5")
    else:
        redis.client.xtrim(KEYS.changes, 0, approximate=False)
        for _ in range(1500):  # more than the worker keeps, so that no reader can catch up change by change
            worker.churn(1)
    worker.churn()
    await agrees(router, worker, "redis")
    assert redis.client.scard(KEYS.blocks) == len(worker.tiers)


async def test_a_restart_takes_the_lease_and_the_old_process_cannot_write(enter, redis, renderer):
    worker = await enter(Publisher())
    worker.churn()
    old_feed = worker.feed
    old = await enter(writing(redis.url, old_feed))
    router = await enter(live_router([worker], renderer, redis_url=redis.url))
    await agrees(router, worker, "redis")
    worker.restart()
    worker.churn(3)
    await enter(writing(redis.url, worker.feed))
    await until(lambda: "its own --id" in (old.problem or ""))
    old_feed.publish({1: Tier.DEVICE}, False)
    await agrees(router, worker, "redis")
    assert redis.client.scard(KEYS.blocks) == len(worker.tiers)


async def test_a_worker_leaves_only_when_lease_and_health_are_both_gone(enter, redis, renderer):
    worker = await enter(Publisher())
    worker.churn()
    router = await enter(live_router([], renderer, redis_url=redis.url))
    async with writing(redis.url, worker.feed):
        await agrees(router, worker, "redis")
    await agrees(router, worker, "http")
    await until(lambda: redis.client.keys() == [FleetKeys().load.encode()])
    await worker.stop()
    await until(lambda: not router.app.fleet.members)
    assert "worker=" not in await router.admin("/metrics")


async def test_another_tokenizer_is_named_and_the_worker_still_serves(enter, renderer):
    worker = await enter(Publisher(fingerprint="0123"))
    router = await enter(live_router([worker], renderer))
    [seen] = (await router.admin("/workers"))["workers"]
    assert (seen["id"], seen["index"]) == (NAME, "approximate")
    assert "tokenizer or chat template (fingerprint 0123)" in seen["problems"][0]
    replies = [await router.post({"prompt": "word " * 50}) for _ in range(2)]
    assert [reply.headers["x-warmroute-reason"] for reply in replies] == ["cold", "approximate_match"]


async def test_a_new_router_finds_both_workers_that_share_an_id(enter, redis, renderer):
    older = await enter(Publisher(name="twin"))
    newer = await enter(Publisher(name="twin"))
    for worker in (older, newer):
        worker.churn()
        writer = await enter(writing(redis.url, worker.feed))
        await until(lambda writer=writer: writer.problem is None)
    router = await enter(live_router([], renderer, redis_url=redis.url))
    await agrees(router, newer, "redis")
    await agrees(router, older, "http")
    shown = {worker["url"]: worker["id"] for worker in (await router.admin("/workers"))["workers"]}
    assert shown == {worker.url: f"twin@{worker.url.partition('://')[2]}" for worker in (older, newer)}
    assert "duplicate_id" in [notice["kind"] for notice in (await router.admin("/status"))["notices"]]
    assert (await router.admin("/drain", {"worker": older.url}))["workers"] == [shown[older.url]]
    assert [worker.url for worker in router.app.fleet.candidates(None)] == [newer.url]
    await router.admin("/undrain", {"worker": "twin"})
    assert len(router.app.fleet.candidates(None)) == 2
