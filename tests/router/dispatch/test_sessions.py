"""Named sessions and shared load, on one router and on replicas with a real Redis."""

import asyncio
import itertools
import json

import pytest

from router.config.session_sources import DEFAULT_SOURCES
from router.prompts.session_names import session_key
from tests.support.fed_stand_in import hold_streams
from tests.support.processes import Redis, Router, free_port
from tests.support.stand_in import StandIn, live_router, until
from tests.support.traffic import words
from worker.protocol.redis_layout import FleetKeys

_prompts = itertools.count()


async def turn(router, headers=None, **fields):
    """Each prompt is new, so that only a session can bring it back to a worker."""
    reply = await router.post({"prompt": words(next(_prompts), 60)} | fields, headers=headers)
    assert reply.status == 200
    return reply


async def homes(routers, headers=None, **fields):
    return {(await turn(router, headers, **fields)).headers["x-warmroute-worker"] for router in routers}


def home_of(router, name):
    return router.app.placer.sessions.home(session_key(name, None), asyncio.get_running_loop().time())


async def test_every_source_names_a_session(fleet):
    router, *_ = await fleet(3, policy="round_robin")
    assert len(await homes([router] * 3)) == 3
    for source in DEFAULT_SOURCES:
        kind, _, name = source.partition(":")
        headers = {"header": {name: source}, "cookie": {"Cookie": f"a=b; {name}={source}"}}.get(kind)
        assert len(await homes([router] * 3, headers, **({name: source} if kind == "body" else {}))) == 1
    assert (await router.admin("/stats"))["sessions"] == len(DEFAULT_SOURCES)


@pytest.mark.parametrize(("policy", "noticed"), [("round_robin", True), ("least_load", True), ("cache_aware", False)])
async def test_a_baseline_that_sessions_overrule_says_so(fleet, caplog, policy, noticed):
    router, *_ = await fleet(3, policy=policy)
    await homes([router] * 3, {"X-Session-Affinity": "one"})
    titles = [notice["title"] for notice in (await router.admin("/status"))["notices"]]
    assert (f"Sessions overrule {policy}" in titles, caplog.text.count("--no-sessions")) == (noticed, noticed)


@pytest.mark.parametrize("way", ["flag", "file"])
async def test_sessions_can_be_turned_off(enter, start, tmp_path, way):
    urls = [(await enter(StandIn())).url for _ in range(2)]
    fleet_file = {"version": 1, "sessions": {"enabled": False}, "models": [{"name": "m", "pools": [{"urls": urls}]}]}
    (path := tmp_path / "fleet.yaml").write_text(json.dumps(fleet_file))
    flags = ["--no-sessions", "--worker-urls", *urls] if way == "flag" else ["--config", path]
    router = await asyncio.to_thread(start(Router("--policy", "round_robin", *flags)).ready, 2)
    body, headers = {"prompt": "a", "session_id": "one"}, {"X-Session-Affinity": "one"}
    replies = [await asyncio.to_thread(router.post, "/v1/completions", body, headers=headers) for _ in range(2)]
    assert [reply.headers["x-warmroute-reason"] for reply in replies] == ["round_robin"] * 2


async def test_the_router_can_set_the_cookie(fleet):
    router, *_ = await fleet(3, session_cookie=True)
    first = await turn(router)
    cookie = {"Cookie": first.headers["Set-Cookie"].partition(";")[0]}
    for _ in range(3):
        again = (await turn(router, cookie)).headers
        assert (again["x-warmroute-worker"], again["x-warmroute-reason"], again.get("Set-Cookie")) == (
            first.headers["x-warmroute-worker"],
            "session",
            None,
        )


@pytest.fixture
async def replicas(enter, renderer, redis):
    workers = [await enter(StandIn()) for _ in range(4)]

    def replica(**settings):
        return live_router(workers, renderer, redis_url=redis.url, **settings)

    replica.workers = workers
    return replica


async def test_a_session_keeps_its_worker_across_routers_and_their_restarts(replicas):
    session = {"x-session-id": "{odd} \xe9: name"}
    async with replicas() as first, replicas() as second:
        seen = await homes([first], session)
        await until(lambda: second.app.placer.sessions)
        seen |= await homes([second, first] * 5, session)
    async with replicas() as restarted:
        assert (await turn(restarted, session)).headers["x-warmroute-reason"] == "session"
        assert len(seen | await homes([restarted] * 3, session)) == 1


async def test_racing_first_turns_settle_on_one_worker(replicas, redis):
    async with replicas(policy="round_robin") as first, replicas(policy="round_robin") as second:
        await turn(first)  # from here on they choose differently
        redis.freeze()  # so that neither hears of the other's choice in time
        raced = [await homes([first, second], {"x-session-id": str(number)}) for number in range(8)]
        redis.thaw()
        assert any(len(each) == 2 for each in raced)
        await until(lambda: all(home_of(first, str(n)) == home_of(second, str(n)) for n in range(8)))
        for number, rivals in enumerate(raced):
            assert await homes([first, second] * 2, {"x-session-id": str(number)}) == {min(rivals)}


async def test_sessions_return_to_an_emptied_redis_and_every_key_expires(replicas, redis):
    async with replicas() as router:
        await turn(router, {"x-session-id": "kept"})
        await until(lambda: redis.client.exists(FleetKeys().sessions))
        redis.client.flushall()
        redis.client.xadd(FleetKeys().load, {"report": b"not JSON"})
        await until(lambda: redis.client.ttl(FleetKeys().sessions) > 0 and redis.client.ttl(FleetKeys().load) > 0)
    assert b"kept" not in repr(redis.client.xrange(FleetKeys().sessions)).encode()


async def test_a_peers_load_counts_until_it_dies(replicas, redis):
    busy = replicas.workers[0]
    hold_streams(busy)
    with Router("--worker-urls", busy.url, "--redis-url", redis.url) as peer:
        await asyncio.to_thread(peer.ready)
        async with replicas() as router:
            url = f"{peer.url}/v1/completions"
            bodies = ({"prompt": words(number, 500), "stream": True} for number in range(40))
            streams = [await router.session.post(url, json=body) for body in bodies]
            view = router.app.fleet.members[busy.url].view
            await until(lambda: view.requests == 40)
            assert busy.id not in await homes([router] * 12)
            peer.kill()
            await until(lambda: view.requests == 0)
            assert (await router.admin("/stats"))["routers"] == 1
            for stream in streams:
                stream.close()


async def test_an_unsupported_topology_is_named_at_start_up_and_sessions_still_work(fleet, start, tmp_path, caplog):
    cluster = start(Redis("--cluster-enabled", "yes", "--cluster-port", free_port(), "--dir", tmp_path))
    router, *_ = await fleet(2, redis_url=cluster.url)
    assert "runs in cluster mode" in caplog.text
    assert len(await homes([router] * 3, {"x-session-id": "local"})) == 1


async def test_a_dotted_path_leads_into_the_body(fleet):
    router, *_ = await fleet(3, policy="round_robin", session_sources=("body:metadata.session_id",))
    assert len(await homes([router] * 3, metadata={"session_id": "nested"})) == 1
    assert len(await homes([router] * 3, **{"metadata.session_id": "flat"})) == 1
    for metadata in ("text", ["session_id"], {"session_id": {}}):
        assert len(await homes([router] * 3, metadata=metadata)) == 3


async def test_a_session_cookie_is_found_in_any_cookie_header(fleet):
    router, *_ = await fleet(3, policy="round_robin", session_cookie=True)
    lines = ["POST /v1/completions HTTP/1.1", "Host: router", "Cookie: a=b", "cookie: warmroute_session=s"]
    async with router.raw("\r\n".join([*lines, "Content-Length: 2", "", "{}"]).encode()) as (reader, _):
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
    assert (head.split()[1], b"set-cookie" in head) == (b"200", False)
    assert home_of(router, "s")
