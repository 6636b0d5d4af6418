"""A router beside workers and routers of another release, whose writes the tests spell out."""

import json
import time

import msgspec
import pytest
from redis.exceptions import RedisError

from router.replication.canary_reports import CanaryReport, CanaryReports
from router.replication.pin_store import PinStore
from router.replication.revision_store import RolloutStore
from router.replication.revisions import State
from router.replication.state_file import FleetPin
from router.rollout.changes import start
from tests.support.publishing import Publisher, agrees, writing
from tests.support.rollouts import models
from tests.support.stand_in import live_router, until
from worker.net.redis_link import RedisLink
from worker.protocol.feed import encode_message
from worker.protocol.pins import NamedPin
from worker.protocol.redis_layout import FleetKeys

UNKNOWN_VERSION = json.dumps({"version": 2, "shaped": "otherwise"})


def widened(document):
    """With a further field in every object."""
    if isinstance(document, list):
        return list(map(widened, document))
    return {k: widened(v) for k, v in document.items()} | {"later": [1]} if isinstance(document, dict) else document


def encoded_later(value):
    return json.dumps(widened(json.loads(msgspec.json.encode(value)))).encode()


@pytest.fixture
async def link(redis):
    link = RedisLink(redis.url)
    yield link
    await link.aclose()


async def test_a_worker_with_more_fields_and_no_bell_is_followed_both_ways(enter, redis, renderer, monkeypatch):
    monkeypatch.setattr("worker.publisher.redis_writer.encode_message", encoded_later)
    later_type = b'{"type":"later","version":1}\n'
    monkeypatch.setattr("worker.publisher.events_route.encode_message", lambda each: later_type + encoded_later(each))
    worker = await enter(Publisher(name="w"))
    router = await enter(live_router([worker], renderer, redis_url=redis.url))
    worker.churn()
    await agrees(router, worker, "http")
    writer = await enter(writing(redis.url, worker.feed))
    writer._redis.keys.bell = "elsewhere"
    await agrees(router, worker, "redis")
    for number, fields in enumerate([{"later": 1}, {"change": later_type}], 1):
        redis.client.xadd(FleetKeys().feed("w/0").changes, fields, id=f"{worker.feed.log.seq}-{number}")
    worker.churn()
    member = router.app.fleet.members[worker.url]
    await until(lambda: member.feed_source != "redis" or worker.equals(member.view.kv_cache.index))
    assert member.feed_source == "redis"


async def test_a_worker_of_an_unknown_version_is_named_and_still_serves(enter, redis, renderer, monkeypatch, caplog):
    def as_version_2(message):
        return encode_message(message).replace(b'"version":1', b'"version":2')

    monkeypatch.setattr("worker.publisher.events_route.encode_message", as_version_2)
    redis.client.hset(FleetKeys().feed("w/0").lease, mapping={"seq": 0, "status": UNKNOWN_VERSION})
    redis.client.sadd(FleetKeys().feeds, "w/0")
    router = await enter(live_router([await enter(Publisher(name="w"))], renderer, redis_url=redis.url))
    [seen] = (await router.admin("/workers"))["workers"]
    assert seen["index"] == "approximate" and "format version 2" in seen["problems"][0]
    assert "the lease of 'w/0': the feed has format version 2" in caplog.text
    assert (await router.post({"prompt": "hello"})).status == 200 and redis.client.sismember(FleetKeys().feeds, "w/0")


async def test_a_peers_further_fields_are_skipped_and_its_unknown_version_is_named(fleet, redis, caplog):
    router, worker = await fleet(redis_url=redis.url)
    report = {"router_id": "peer", "shares": {worker.id: [3, 0, 0, 0, "", 0, "later"]}, "complete": True, "later": 1}
    redis.client.xadd(FleetKeys().load, {"report": UNKNOWN_VERSION})
    redis.client.xadd(FleetKeys().load, {"later": "kind"})
    redis.client.xadd(FleetKeys().load, {"later": 1, "report": json.dumps(report | {"version": 1})})
    redis.client.xadd(FleetKeys().sessions, {"session": json.dumps([7, worker.id, 0, time.time(), "later"])})
    placer = router.app.placer
    await until(lambda: placer.workers[0].requests == 3 and placer.sessions.home(7, time.monotonic()) == worker.id)
    assert "format version 2" in caplog.text


async def test_pins_of_a_later_release_are_read_or_else_named_and_kept(redis, link, caplog):
    pin = FleetPin(NamedPin("a", prompt="text"))
    store = PinStore(link)
    fields = {"origin": "x", "revision": 1, "later": 1, "pin:a": encoded_later(pin), "pin:b": UNKNOWN_VERSION}
    redis.client.hset(FleetKeys().pins, mapping=fields)
    await store.refresh()
    assert store.pins == {"a": pin} and "'pin:b' in Redis: it has format version 2" in caplog.text
    redis.client.flushall()
    await store.refresh()
    assert redis.client.hget(FleetKeys().pins, "pin:b").decode() == UNKNOWN_VERSION


async def test_a_rollout_of_a_later_release_is_read_or_else_named_and_left_alone(redis, link):
    state = start(State(serial=1), models({"urls": ["http://a:1"]}), "apply", 0.0)
    store = RolloutStore(link)
    redis.client.hset(FleetKeys().rollout, mapping={"stamp": "a", "state": encoded_later(state)})
    redis.client.hset(FleetKeys().witnesses, "peer", json.dumps({"revision": 1, "at": 0, "models": {}, "later": 1}))
    await store.refresh()
    assert store.state == state and set(await CanaryReports(link).exchange("own", CanaryReport(1, 0, {}))) == {
        "own",
        "peer",
    }
    redis.client.hset(FleetKeys().rollout, mapping={"stamp": "b", "state": UNKNOWN_VERSION})
    with pytest.raises(RedisError, match="format version 2"):
        await store.change(lambda _: State())
    assert store.state == state and redis.client.hget(FleetKeys().rollout, "state").decode() == UNKNOWN_VERSION
