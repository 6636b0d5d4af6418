"""Revisions on routers in the test's own process."""

import asyncio
import json
import re

import pytest
from aiohttp import web

from router.config.reader import parse_models
from tests.support.fed_stand_in import hold_streams
from tests.support.rollouts import QUICK, model, models, pool, steady_load
from tests.support.stand_in import StandIn, live_router, until
from tests.support.traffic import words
from worker.protocol.redis_layout import FleetKeys

CHAT = "/v1/chat/completions"
SLOW = QUICK | {"step_s": 600}


@pytest.fixture
async def blue(enter):
    return await enter(StandIn())


@pytest.fixture
async def green(enter):
    return await enter(StandIn())


@pytest.fixture
def router_of(enter, renderer):
    return lambda fleet, **settings: enter(live_router([], renderer, models=fleet, **settings))


async def fail(_):
    return web.json_response({"error": {"message": "out of memory"}}, status=500)


async def apply(router, *pools, **fields):
    return await router.admin("/rollout", {"models": [model(*pools, **fields)]})


async def reaches(router, **wanted):
    async def check():
        report = await router.admin("/rollout")
        return wanted.items() <= report.items() and report

    return await until(check, 30)


async def states(router):
    return {worker["id"]: worker["state"] for worker in (await router.admin("/workers"))["workers"]}


async def test_models_aliases_and_weights(enter, router_of, blue, green):
    other = await enter(StandIn("other"))
    first = model(pool("blue", blue), pool("green", green, weight=0), aliases=["nickname"])
    router = await router_of(parse_models([first, model(pool("default", other), name="other")]))
    for name in ("m", "other", "nickname", "m"):
        assert (await router.post(b'{"top_p": 1.0e0, "model":"%s","prompt":"hi"}' % name.encode())).status == 200
    assert [body for _, body in blue.received] == [b'{"top_p": 1.0e0, "model":"m","prompt":"hi"}'] * 3
    assert (len(green.received), len(other.received)) == (0, 1)
    unknown = await router.post({"model": "nobody", "prompt": "hi"})
    assert (unknown.status, b"m, nickname, other" in unknown.data) == (404, True)
    async with router.session.get(f"{router.url}/v1/models") as listing:
        assert [card["id"] for card in (await listing.json())["data"]] == ["m", "nickname", "other"]


async def test_a_failing_pool_is_rolled_back_and_a_good_one_takes_over_with_no_failed_request(router_of, blue, green):
    router = await router_of(models(pool("blue", blue)))
    answer = green.answer
    green.answer = fail
    async with steady_load(router.url) as statuses:
        await apply(router, pool("green", green))
        report = await reaches(router, state="rolled_back", revision=1)
        assert re.search("error_rate|breaker opened", report["history"][-1]["reason"])
        green.answer = answer
        await apply(router, pool("green", green))
        await reaches(router, state="complete", revision=3)
        assert await states(router) == {green.id: "ready"}
        await router.admin("/rollout/rollback", {"to": None})
        await reaches(router, state="complete", revision=4)
        assert await states(router) == {blue.id: "ready"}
    assert set(statuses) == {(router.url, 200)}


async def test_without_traffic_it_waits_and_a_second_apply_is_refused_on_any_router(router_of, blue, green, redis):
    routers = [await router_of(models(pool("blue", blue)), redis_url=redis.url) for _ in range(2)]
    replies = await asyncio.gather(*(apply(each, pool(f"green{n}", green)) for n, each in enumerate(routers)))
    assert sorted(reply.get("error", {}).get("code", "") for reply in replies) == ["", "rollout_running"]
    for router in routers:
        await reaches(router, message="waiting for traffic: 0 of 10 requests on the new pools", percent=25)
    redis.client.flushall()
    await until(lambda: redis.client.exists(FleetKeys().rollout))
    late = await router_of(models(pool("blue", blue)), redis_url=redis.url)
    await reaches(late, target=2, percent=25)
    await late.admin("/rollout/rollback", {"to": None})
    await reaches(routers[0], state="rolled_back", revision=1)


async def test_the_later_of_file_and_apply_wins_across_restarts(renderer, blue, green, redis):
    def router_from(*workers):
        return live_router([], renderer, models=models(pool("blue", *workers)), redis_url=redis.url)

    async with router_from(blue) as router:
        assert (await apply(router, pool("blue", blue, green)))["state"] == "complete"
    async with router_from(blue) as router:
        assert (await reaches(router, revision=2))["file_differs"] and len(await states(router)) == 2
    async with router_from(green) as router:
        await reaches(router, revision=3, file_differs=False)


async def test_a_failing_rollout_stops_even_without_redis(router_of, blue, green, redis):
    router = await router_of(models(pool("blue", blue)), redis_url=redis.url)
    await apply(router, pool("green", green), rollout=SLOW)
    await reaches(router, percent=25)
    redis.kill()
    green.answer = fail
    async with steady_load(router.url) as statuses:
        await reaches(router, state="rolled_back")
    assert set(statuses) == {(router.url, 200)}
    assert (await apply(router, pool("green", green)))["error"]["code"] == "redis_unavailable"


async def share_a_system_prompt(router):
    for number in range(6):
        messages = [
            {"role": "system", "content": words("system", 200)},
            {"role": "user", "content": f"{number} private"},
        ]
        assert (await router.post({"model": "m", "messages": messages, "cache_salt": "s"}, CHAT)).status == 200


@pytest.mark.parametrize("warming", [True, False])
async def test_a_new_worker_gets_pins_and_hot_prefixes_before_users(router_of, blue, green, warming):
    pins = [{"name": "terms", "prompt": words("terms", 60)}]
    router = await router_of(models(pool("blue", blue), pins=pins), warming=warming)
    await share_a_system_prompt(router)
    computed = asyncio.Event()
    answer = green.answer

    async def slowly(request):
        await computed.wait()
        return await answer(request)

    green.answer = slowly
    await apply(router, pool("blue", blue, green), pins=pins)
    await until(lambda: green.received)
    await share_a_system_prompt(router)
    assert ((await states(router))[green.id], len(green.received)) == ("warming", 1)
    computed.set()
    await until(lambda: router.app.fleet.members[green.url].usable)
    pinned, *hot = [json.loads(body) for _, body in green.received[: 1 + warming]]
    assert (pinned["prompt"], pinned["max_tokens"]) == (words("terms", 60), 1)
    assert [(body["messages"][0]["content"], body["cache_salt"]) for body in hot] == [
        (words("system", 200), "s")
    ] * warming
    assert not any(b"private" in body or b"system" in body * (not warming) for _, body in green.received)


async def test_a_failed_warm_up_rolls_back_before_any_user_is_sent(router_of, blue, green):
    router = await router_of(models(pool("blue", blue)))
    await share_a_system_prompt(router)
    green.answer = fail
    await apply(router, pool("green", green))
    assert "warm-up failed: out of memory" in (await reaches(router, state="rolled_back"))["history"][-1]["reason"]


async def test_a_drained_worker_finishes_its_stream_and_its_sessions_move_once(enter, renderer, blue, green, redis):
    router, peer = [await enter(live_router([blue, green], renderer, redis_url=redis.url)) for _ in range(2)]
    session = {"x-session-id": "s"}
    body = {"prompt": words(1, 50), "stream": True}
    answer = blue.answer
    gate = hold_streams(blue, green)
    stream = await router.session.post(f"{router.url}/v1/completions", json=body, headers=session)
    blue.answer = green.answer = answer
    home = stream.headers["x-warmroute-worker"]

    async def homes():
        return {
            (await each.post(body, headers=session)).headers["x-warmroute-worker"] for each in (router, peer, router)
        }

    await router.admin("/drain", {"worker": f"http://{home}"})
    await reaches(peer, drained=[home])
    assert (await states(peer))[home] == "draining" and await homes() == {blue.id, green.id} - {home}
    gate.set()
    assert (await stream.read()).endswith(b"[DONE]\n\n")
    await peer.admin("/undrain", {"worker": home})
    await reaches(router, drained=[])
    assert await homes() == {blue.id, green.id} - {home}
    assert "no worker has" in (await router.admin("/drain", {"worker": "nobody"}))["error"]["message"]
    assert "--config" in (await apply(router, pool("blue", blue)))["error"]["message"]
