"""Sidecars that come back on another engine's port."""

import contextlib

import pytest
from aiohttp import web

from tests.support.publishing import Publisher, writing
from tests.support.stand_in import StandIn, live_router, until
from worker.protocol.feed import Announcement


class SidecarPort(Publisher):
    """One port, on which the sidecar of any engine can start."""

    def start_for(self, engine, advertised=None):
        self.announcement = Announcement(engine.id, advertised or engine.url, ("m",), 16, 1 << 20, feed_url=self.url)
        self.restart()
        self.churn()

    async def _health(self, _):
        worker = self.feed.worker
        position = {"id": worker.id, "epoch": self.feed.log.epoch, "seq": self.feed.log.seq}
        return web.json_response({"feed": position, "engine_url": worker.url})

    @property
    def port(self):
        return int(self.url.rpartition(":")[2])


@pytest.fixture(autouse=True)
def quick_checks(monkeypatch):
    monkeypatch.setattr("router.fleet.health.INTERVAL_S", 0.05)
    monkeypatch.setattr("router.fleet.feeds.leases.INTERVAL_S", 0.05)


@pytest.fixture
async def engines(enter):
    return [await enter(StandIn()) for _ in range(2)]


@pytest.fixture
async def ports(enter, engines):
    ports = [await enter(SidecarPort()) for _ in engines]
    for port, engine in zip(ports, engines, strict=True):
        port.start_for(engine)
    return ports


async def follows(router, address, engine, port):
    def check():
        member = router.app.fleet.members.get(address)
        if member is None or (member.view.id, member.url, member.feed_url) != (engine.id, engine.url, port.url):
            return False
        return member.view.kv_cache.quality == "exact" and member.positions and port.equals(member.index)

    await until(check)


async def refuses(router, engine):
    member = router.app.fleet.members[engine.url]
    await until(lambda: any("that of another engine" in problem for problem in member.problems))
    await until(lambda: not member.positions)
    assert (member.view.id, member.state) == (engine.id, "ready")
    assert member.view.kv_cache.quality != "exact"


async def test_engines_found_by_leases_follow_their_own_sidecars(enter, redis, renderer, engines, ports):
    router = await enter(live_router([], renderer, redis_url=redis.url))
    async with contextlib.AsyncExitStack() as writers:
        for engine, port in zip(engines, ports, strict=True):
            await writers.enter_async_context(writing(redis.url, port.feed))
            await follows(router, engine.url, engine, port)
    ports[0].start_for(engines[1])
    await enter(writing(redis.url, ports[0].feed))
    ports[1].start_for(engines[1], advertised="http://127.0.0.1:1")  # the sidecar that was here has gone
    await follows(router, engines[1].url, engines[1], ports[0])
    await refuses(router, engines[0])
    ports[1].start_for(engines[0])
    await enter(writing(redis.url, ports[1].feed))
    await follows(router, engines[0].url, engines[0], ports[1])


async def test_a_sidecars_address_leads_to_whichever_engine_it_names(enter, renderer, engines, ports):
    router = await enter(live_router(ports[:1], renderer))
    await follows(router, ports[0].url, engines[0], ports[0])
    await engines[0].stop()
    ports[0].start_for(engines[1])
    await follows(router, ports[0].url, engines[1], ports[0])
    await until(lambda: router.app.fleet.ready())
    assert (await router.post({"prompt": "hello"})).headers["x-warmroute-worker"] == engines[1].id


async def test_a_feed_port_is_followed_only_by_the_engine_that_it_names(enter, renderer, engines, ports):
    router = await enter(live_router(engines, renderer, feed_port=ports[0].port))
    await follows(router, engines[0].url, engines[0], ports[0])
    await refuses(router, engines[1])
    ports[0].start_for(engines[1])
    await follows(router, engines[1].url, engines[1], ports[0])
    await refuses(router, engines[0])


async def test_a_sidecar_on_the_feed_port_may_know_its_engine_by_another_url(enter, renderer, engines, ports):
    ports[0].start_for(engines[0], advertised="http://localhost:1")
    router = await enter(live_router(engines[:1], renderer, feed_port=ports[0].port))
    await follows(router, engines[0].url, engines[0], ports[0])
