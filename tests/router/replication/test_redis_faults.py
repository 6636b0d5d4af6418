"""A real Redis that fails in each way, and what is left in it afterwards."""

import asyncio

import pytest

from router.replication import peers
from router.replication.pin_store import PinStore
from router.replication.state_file import FleetPin
from router.scheduling.sessions import SessionRules
from tests.support.publishing import Publisher, agrees, writing
from tests.support.stand_in import live_router, until
from worker.net import redis_link
from worker.protocol.errors import RequestError
from worker.protocol.pins import NamedPin
from worker.protocol.redis_layout import FleetKeys
from worker.publisher import redis_writer


@pytest.fixture(autouse=True)
def quick_limits(monkeypatch):
    monkeypatch.setattr(redis_link, "TIMEOUT_S", 1.0)
    monkeypatch.setattr("router.fleet.feeds.redis_source.COOLDOWN_S", 0.2)


async def health(router):
    return (await router.admin("/health"))["status"]


async def test_no_request_fails_and_a_pin_is_refused_clearly_whatever_ails_redis(enter, redis, renderer):
    setting = redis.client.config_set
    ailments = {
        "Connect call failed": (redis.kill, redis.start),
        "no answer in time": (redis.freeze, redis.thaw),
        "good replicas": (lambda: setting("min-replicas-to-write", 1), lambda: setting("min-replicas-to-write", 0)),
        "maxmemory": (lambda: setting("maxmemory", 1), lambda: setting("maxmemory", 0)),
    }
    redis.kill()  # so the first is a start without it
    worker = await enter(Publisher())
    await enter(writing(redis.url, worker.feed))
    router = await enter(live_router([worker], renderer, redis_url=redis.url))
    for cause, (begin, end) in ailments.items():
        begin()
        worker.churn()
        assert (await router.post({"prompt": cause})).status == 200
        await agrees(router, worker, "http")
        assert await health(router) == "degraded"
        with pytest.raises(RequestError, match=f"cannot be written now: .*{cause}"):
            await PinStore(router.app.leases.redis).put(FleetPin(NamedPin("a", prompt="text")))
        end()
        worker.churn()
        await agrees(router, worker, "redis")
        assert await health(router) == "ok"


async def test_a_dead_worker_an_idle_session_and_a_departed_router_leave_nothing(enter, redis, renderer, monkeypatch):
    monkeypatch.setattr(redis_writer, "LEASE_MS", 1200)
    monkeypatch.setattr(peers, "LAPSE_S", 1.0)
    worker = await enter(Publisher())
    worker.churn()
    writer = await enter(writing(redis.url, worker.feed))
    async with live_router([], renderer, redis_url=redis.url, sessions=SessionRules(idle_s=1.0)) as router:
        await agrees(router, worker, "redis")
        worker.churn()
        await router.post({"prompt": "hello"}, headers={"x-session-id": "brief"})
        await until(lambda: redis.client.exists(FleetKeys().sessions, FleetKeys().load) == 2)
        assert len(redis.client.keys()) >= 7

        async def never(*_):
            await asyncio.Future()

        with monkeypatch.context() as dead:  # it writes nothing more, and says no goodbye
            dead.setattr(writer, "_write_and_wait", never)
            await until(lambda: keys_beside_usage(redis) == [FleetKeys().load.encode()])
    await until(lambda: not keys_beside_usage(redis))


def keys_beside_usage(redis):
    return [key for key in redis.client.scan_iter() if not key.startswith(FleetKeys().usage.encode())]
