"""One odd worker, lease or peer harms no other, and an index is true or says that it is not."""

import json

import pytest
from msgspec.structs import replace

from router.fleet.feeds.leases import Leases
from router.fleet.feeds.redis_reader import read_snapshot
from router.fleet.feeds.sync import FeedSync
from router.replication.canary_reports import CanaryReport, CanaryReports
from tests.support.fed_stand_in import FedStandIn
from tests.support.index_owner import Owner
from tests.support.publishing import Publisher, agrees, writing
from tests.support.stand_in import live_router, until
from worker.net.redis_link import RedisLink
from worker.protocol.feed import Announcement, FeedError, Load, Status, encode_message
from worker.protocol.redis_layout import FleetKeys

KEYS = FleetKeys()
HUGE = 10**400


@pytest.fixture
async def link(redis):
    link = RedisLink(redis.url)
    yield link
    await link.aclose()


def write_lease(redis, name, seq=0, epoch="e", running=0, **announced):
    worker = replace(Announcement(name, "http://127.0.0.1:1", ("m",), 16, 64), **announced)
    status = encode_message(Status(epoch=epoch, seq=0, worker=worker, load=Load(running=running)))
    redis.client.hset(KEYS.feed(f"{name}/0").lease, mapping={"epoch": epoch, "seq": seq, "status": status})
    redis.client.sadd(KEYS.feeds, f"{name}/0")


async def test_a_worker_of_an_unknown_engine_serves_beside_the_others(enter, renderer):
    workers = [await enter(FedStandIn(engine=engine)) for engine in ("from-a-later-release", "vllm")]
    router = await enter(live_router(workers, renderer, policy="round_robin"))
    chat = {"messages": [{"role": "user", "content": "hello"}]}
    replies = [await router.post(chat, "/v1/chat/completions") for _ in range(2)]
    assert {(reply.status, reply.headers["x-warmroute-worker"]) for reply in replies} == {(200, w.id) for w in workers}
    assert (await router.admin("/workers"))["workers"][0]["engine"] == "from-a-later-release"


async def test_each_odd_lease_is_named_and_skipped(redis, caplog):
    write_lease(redis, "sound")
    write_lease(redis, "load", running=HUGE)
    write_lease(redis, "seq", seq="9" * 5000)
    write_lease(redis, "host", url="http://a..invalid:1")
    write_lease(redis, "feed", feed_url="ftp://127.0.0.1")
    write_lease(redis, "impostor", id="sound")
    write_lease(redis, "string")
    redis.client.set(KEYS.feed("string/0").lease, "text")
    leases = Leases(redis.url)
    for _ in range(2):
        await leases._poll()
    await leases.redis.aclose()
    assert list(leases.by_name) == ["sound/0"]
    for name in ("load", "seq", "host", "feed", "impostor", "string"):
        assert caplog.text.count(f"cannot read the lease of '{name}/0'") == 1


@pytest.mark.parametrize("names", ["ab", "ba"])
async def test_the_later_of_two_leases_takes_a_url(redis, names):
    leases = Leases(redis.url)
    for name in names:
        write_lease(redis, name)
        await leases._poll()
    await leases.redis.aclose()
    assert leases.by_url["http://127.0.0.1:1", 0].worker.id == names[1]


async def test_a_peers_huge_numbers_are_named_and_skipped(fleet, redis, caplog):
    router, worker = await fleet(redis_url=redis.url)
    for peer, share in enumerate([[HUGE], [1, HUGE], [1, 0, 1e308], [-5], [3]]):
        report = {"router_id": str(peer), "shares": {worker.id: share}, "complete": True}
        redis.client.xadd(KEYS.load, {"report": json.dumps(report)})
    await until(lambda: router.app.placer.workers[0].requests == 3)
    assert (await router.post({"prompt": "hello"})).status == 200
    assert caplog.text.count("skipping another router's load report") == 4


@pytest.mark.parametrize("metrics", [{"errors": -1}, {"samples": 1e308}, {"kinds": {"first": [1, 1e6]}}])
async def test_a_peers_impossible_canary_metrics_are_dropped(redis, link, metrics):
    report = {"revision": 1, "at": 0, "models": {"m": {"step": 1, "new": metrics, "old": {}}}}
    redis.client.hset(KEYS.witnesses, "peer", json.dumps(report))
    assert list(await CanaryReports(link).exchange("own", CanaryReport(1, 0, {}))) == ["own"]


async def abandoned_feed(redis, worker):
    """Leaves the worker's feed in Redis with no writer, which would mend it within a second. Returns its keys."""
    keys = KEYS.feed(f"{worker.feed.worker.id}/0")
    worker.churn()
    async with writing(redis.url, worker.feed):
        await until(lambda: redis.client.hget(keys.lease, "seq") == b"1" and redis.client.exists(KEYS.feeds))
        copies = {key: redis.client.dump(key) for key in (keys.lease, keys.blocks, keys.host, KEYS.feeds)}
    for key, copy in copies.items():
        redis.client.restore(key, 0, copy, replace=True)
    return keys


@pytest.mark.parametrize(
    ("evicted", "sizes"), [("blocks", None), ("host", None), ("blocks", ""), ("blocks", "earlier-epoch 1 0 0")]
)
async def test_an_evicted_set_is_not_loaded(enter, redis, link, evicted, sizes):
    """A worker of an earlier release writes no `sizes`, and leaves its predecessor's."""
    worker = await enter(Publisher(name="w"))
    keys = await abandoned_feed(redis, worker)
    if sizes is not None:
        redis.client.hset(keys.lease, "sizes", sizes)
    totals = await read_snapshot(link, keys, worker.feed.log.epoch, FeedSync(Owner()))
    assert totals.blocks == len(worker.tiers)
    redis.client.delete(getattr(keys, evicted))
    with pytest.raises(FeedError, match="its set"):
        await read_snapshot(link, keys, worker.feed.log.epoch, FeedSync(Owner()))


@pytest.mark.parametrize("is_evicted", [True, False])
async def test_a_worker_whose_set_is_unusable_is_read_directly(enter, redis, renderer, caplog, is_evicted):
    worker = await enter(Publisher(name="w"))
    keys = await abandoned_feed(redis, worker)
    redis.client.delete(keys.blocks)
    if not is_evicted:
        redis.client.set(keys.blocks, "text")
    router = await enter(live_router([], renderer, redis_url=redis.url))
    await agrees(router, worker, "http")
    assert "unavailable" not in caplog.text


async def test_a_worker_replaces_its_set_if_it_has_the_wrong_type(enter, redis):
    worker = await enter(Publisher(name="w"))
    worker.churn()
    blocks = KEYS.feed("w/0").blocks
    await enter(writing(redis.url, worker.feed))
    await until(lambda: redis.client.exists(blocks))
    redis.client.set(blocks, "text")
    worker.churn()
    await until(lambda: redis.client.type(blocks) == b"set" and redis.client.scard(blocks) == len(worker.tiers))


async def test_only_a_policy_that_can_evict_is_reported(redis, link):
    seen = []
    for setting in [("maxmemory-policy", "volatile-lru"), ("maxmemory", "1gb"), ("maxmemory-policy", "noeviction")]:
        redis.client.config_set(*setting)
        seen.append(await link.eviction_policy())
    assert seen == [None, "volatile-lru", None]


async def test_an_eviction_policy_is_a_notice_and_the_lag_is_exported(enter, redis, renderer):
    redis.client.config_set("maxmemory", "1gb", "maxmemory-policy", "volatile-ttl")
    router = await enter(live_router([await enter(Publisher(name="w"))], renderer, redis_url=redis.url))
    await until(lambda: router.app.leases.eviction_policy and router.app.fleet.ready()[0].index)
    status = await router.admin("/status")
    [notice] = [each for each in status["notices"] if each["kind"] == "redis_eviction"]
    assert "volatile-ttl" in notice["text"] and status["workers"][0]["feed_lag_s"] == 0
    assert 'warmroute_feed_lag_seconds{worker="w"} 0.0' in await router.admin("/metrics")
