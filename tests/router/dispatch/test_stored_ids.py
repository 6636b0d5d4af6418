"""Any id that an engine made finds that engine."""

import json

import pytest
from aiohttp import web

from router.config.limits import SessionRules
from tests.support.stand_in import failing


def storing(worker, *ids):
    """As both engines do, it answers 404 for an id that it does not have."""

    async def answer(request):
        fields = json.loads(await request.read() or "{}")
        named = fields.get("previous_response_id") or [*request.path.split("/")[3:], None][0]
        if named and named not in ids:
            return web.json_response({"error": {"message": "not found"}}, status=404)
        return web.json_response({"id": named if request.method == "GET" else f"{worker.id}-{len(worker.received)}"})

    worker.answer = answer
    return answer


async def fetch(router, path, method="GET"):
    async with router.session.request(method, router.url + path) as reply:
        return reply.status


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("GET", "/v1/responses/{}"),
        ("DELETE", "/v1/responses/{}"),
        ("POST", "/v1/responses/{}/cancel"),
        ("GET", "/v1/videos/{}/content"),
        ("continue", ""),
    ],
)
async def test_an_id_that_the_router_never_saw_is_found_and_then_remembered(fleet, method, path):
    router, *workers = await fleet(5)
    for number, worker in enumerate(workers):
        storing(worker, f"id{number}")

    async def use(name):
        if method == "continue":
            return (await router.post({"input": "x", "previous_response_id": name}, "/v1/responses")).status
        return await fetch(router, path.format(name), method)

    assert [await use(f"id{number}") for number in range(5)] == [200] * 5
    asked = sum(len(worker.received) for worker in workers)
    assert [await use(f"id{number}") for number in range(5)] == [200] * 5
    assert sum(len(worker.received) for worker in workers) == asked + 5
    assert [await use("unknown") for _ in range(4)] == [404] * 4
    assert {worker["breaker"] for worker in (await router.admin("/workers"))["workers"]} == {"closed"}


@pytest.mark.parametrize("is_known", [True, False])
@pytest.mark.parametrize("status", [429, 500, 503])
async def test_a_fault_of_its_worker_is_no_404_and_loses_nothing(fleet, is_known, status):
    router, home, other = await fleet(2)
    answer = storing(home, "mine")
    storing(other)
    if is_known:
        assert await fetch(router, "/v1/responses/mine") == 200
    home.answer = failing(status)
    assert await fetch(router, "/v1/responses/mine") in (status, 503)
    home.answer = answer
    assert await fetch(router, "/v1/responses/mine") == 200


async def test_stored_ids_push_out_no_named_session(fleet, redis):
    router, *workers = await fleet(2, sessions=SessionRules(limit=8), redis_url=redis.url)
    for worker in workers:
        storing(worker)
    headers = {"x-session-id": "named"}
    await router.post({"prompt": "x"}, headers=headers)
    for _ in range(12):
        await router.post({"input": "x"}, "/v1/responses")
    assert (await router.post({"prompt": "x"}, headers=headers)).headers["x-warmroute-reason"] == "session"
