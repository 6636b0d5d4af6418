"""The OpenAPI document describes the routes that are served, and bad input to them changes nothing."""

import re

import jsonschema
import pytest

from router import app as router_app
from tests.support.rollouts import model, models, pool
from tests.support.stand_in import StandIn, live_router, until


@pytest.fixture
async def served(enter, renderer, monkeypatch):
    """A router, its workers, and the routes that its admin port has."""
    built, build = [], router_app._admin_app
    monkeypatch.setattr(router_app, "_admin_app", lambda *parts: built.append(build(*parts)) or built[0])
    workers = [StandIn() for _ in range(3)]
    for worker in workers:
        worker.app.router.add_post("/reset_prefix_cache", worker.answer)
        await enter(worker)
    router = await enter(live_router([], renderer, models=models(pool("main", workers[0]))))
    routes = {f"{each.method} {each.resource.canonical}" for each in built[0].router.routes() if each.method != "HEAD"}
    return router, workers, routes


async def test_every_route_is_described_and_answers_as_described(served):
    router, workers, routes = served
    document = await router.admin("/openapi.json")
    operations = {
        f"{method.upper()} {path}": each for path, item in document["paths"].items() for method, each in item.items()
    }
    assert operations.keys() == routes
    assert len({each["operationId"] for each in operations.values()}) == len(routes)

    def validate(value, content):
        jsonschema.validate(value, content["application/json"]["schema"] | {"components": document["components"]})

    async def call(route, body=None, **parameters):
        method, path = route.format(**parameters).split()
        async with router.session.request(method, router.admin_url + path, json=body) as reply:
            described = operations[route]["responses"]["200" if reply.ok else "default"]["content"]
            assert reply.content_type in described
            if body:
                validate(body, operations[route]["requestBody"]["content"])
            if reply.content_type == "application/json":
                validate(await reply.json(), described)
            if reply.ok:
                routes.discard(route)
            return reply.ok

    prompt = {"prompt": "word " * 40}
    request_id = (await router.post(prompt)).headers["x-request-id"]
    await call("GET /cache/blocks")
    await call("POST /explain", prompt)
    await call("POST /weights/hold", {"mode": "wait"})
    await call("POST /weights/release", {"version": "1"})
    await call("POST /weights/update", {"version": "2", "call": {"path": "/v1/load"}})
    await call("POST /cache/reset", {"model": "m"})
    await call("POST /pins", prompt | {"name": "p"})
    await call("POST /workers", {"url": workers[1].url})
    await call("DELETE /workers/{id}", id=workers[1].id)
    await call("POST /drain", {"worker": workers[0].id})
    await call("POST /undrain", {"worker": workers[0].id})
    for route in ("POST /rollout/plan", "POST /rollout"):
        await call(route, {"models": [model(pool("green", workers[2]))], "if_revision": 3})
    await call("POST /rollout/pause")
    await until(lambda: call("POST /rollout/promote"))
    for route in sorted(routes):
        assert await call(route, id=request_id, name="p"), route
    assert not await call("GET /requests/{id}", id="none")
    assert not routes and not re.search(r"#/\$defs", str(document))


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("POST /workers", {}, "url"),
        ("POST /workers", {"url": 5}, "url"),
        ("POST /workers", {"url": "ftp://a"}, "url"),
        ("POST /workers", {"url": "a:1", "modle": "m"}, "modle"),
        ("POST /workers", {"url": "a:1", "model": "x"}, "model"),
        ("POST /workers", {"url": "a:1", "pool": "x"}, "pool"),
        ("DELETE /workers/nobody", None, "id"),
        ("POST /rollout", {"if_revision": "1"}, "if_revision"),
        ("POST /rollout", {"if_revision": True}, "if_revision"),
        ("POST /rollout", {"ifRevision": 7}, "ifRevision"),
        ("POST /rollout/rollback", {"to": -1}, "to"),
        ("POST /rollout/rollback", {"to": 7}, "to"),
        ("POST /rollout/rollback", {"revision": 1}, "revision"),
        ("POST /rollout/promote", {"model": "x"}, "model"),
        ("POST /rollout/pause", {"model": ["m"]}, "model"),
        ("GET /fleet?revision=x", None, "revision"),
        ("GET /usage?tennant=a", None, "tennant"),
        ("GET /cache/blocks?worker=x", None, "worker"),
        ("GET /cache/blocks?cursor=x", None, "cursor"),
        ("GET /cache/blocks?limit=0", None, "limit"),
    ],
)
async def test_bad_input_names_its_field_and_changes_nothing(served, route, body, param):
    router, workers, _ = served
    method, path = route.split()
    if path == "/rollout":
        body = body | {"models": [model(pool("main", *workers))]}
    before = await router.admin("/fleet")
    async with router.session.request(method, router.admin_url + path, json=body) as reply:
        assert (reply.status in (400, 404), (await reply.json())["error"]["param"]) == (True, param)
    assert await router.admin("/fleet") == before
