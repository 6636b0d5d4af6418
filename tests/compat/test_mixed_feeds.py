"""A router follows the workers and sidecars of the other version exactly, over Redis and over HTTP."""

import contextlib
from types import SimpleNamespace

import pytest

from tests.compat.engines import CHAT, caught_up, prompt
from tests.compat.versions import CURRENT, RELEASED
from tests.support.processes import Redis, http, wait_for
from tests.support.zmq_engine import ZmqEngine

pytestmark = pytest.mark.compat

DIRECTIONS = {"released_feeds_current": (RELEASED, CURRENT), "current_feeds_released": (CURRENT, RELEASED)}
EARLY = prompt("cached before the routers start")


@pytest.fixture(scope="module", params=DIRECTIONS)
def fleet(request, tiny_model):
    """A worker, which serves `m`, and a sidecar, whose engine serves `stock`, with a router for each transport."""
    publisher, follower = DIRECTIONS[request.param]
    with contextlib.ExitStack() as stack:
        start = stack.enter_context
        redis = start(Redis())
        flags = "--redis-url", redis.url, "--cache-tokens", 512, "--host-cache-tokens", 256
        worker = start(publisher.worker(tiny_model, *flags))
        engine = start(ZmqEngine(name="stock", capacity_tokens=768, model=tiny_model))
        sidecar = start(publisher.sidecar(engine, "--redis-url", redis.url, "--model", tiny_model)).ready()
        worker.ready()
        sources = {"redis": ["--redis-url", redis.url], "http": ["--worker-urls", worker.url, sidecar.url]}
        worker.complete(EARLY)
        engine.complete(EARLY)
        routers = {name: start(follower.router("--model", tiny_model, *flags)) for name, flags in sources.items()}
        for name, router in routers.items():
            router.ready(2)
            wait_for(lambda: [each["feed"] for each in router.workers().values()] == [name] * 2)  # noqa: B023
        yield SimpleNamespace(publisher=publisher, worker=worker, sidecar=sidecar, routers=routers)


def catch_up(fleet):
    for router in fleet.routers.values():
        router.caught_up(fleet.worker)
        caught_up(router, fleet.sidecar)


def predictions(fleet, model, body):
    catch_up(fleet)
    reports = {name: router.explain({"model": model} | body) for name, router in fleet.routers.items()}
    return {name: report["workers"][0]["cached_tokens"] for name, report in reports.items()}


def on_both(tokens):
    return {"redis": tokens, "http": tokens}


def send_directly(fleet, model, body):
    """The engine's own count of cached tokens. No router sees the request, so only a feed can tell of it."""
    url = fleet.worker.url if model == "m" else fleet.sidecar.engine.url
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    reply = http.post(url + path, json={"model": model, "max_tokens": 1} | body)
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("model", ["m", "stock"])
def test_a_snapshot_and_later_stores_and_evictions_are_all_followed(fleet, model):
    assert predictions(fleet, model, {"prompt": EARLY}) == on_both(64)

    for body in (CHAT, {"prompt": prompt("salted"), "cache_salt": "salt"}):
        assert predictions(fleet, model, body) == on_both(0)
        send_directly(fleet, model, body)
        predicted = predictions(fleet, model, body)
        assert predicted == on_both(send_directly(fleet, model, body)) != on_both(0)

    for seed in range(6):
        send_directly(fleet, model, {"prompt": prompt(seed, 400)})
    assert predictions(fleet, model, {"prompt": EARLY}) == on_both(send_directly(fleet, model, {"prompt": EARLY}))


def test_the_host_tier_is_followed(fleet):
    for seed in ("first", "second"):
        send_directly(fleet, "m", {"prompt": prompt(seed, 400)})
    catch_up(fleet)
    on_host = sum(block["tier"] == "host" for block in fleet.worker.get("/cache/blocks")["blocks"])
    seen = {name: router.workers()[fleet.worker.id]["host_blocks"] for name, router in fleet.routers.items()}
    assert seen == on_both(on_host) != on_both(0)


@pytest.mark.parametrize("model", ["m", "stock"])
@pytest.mark.parametrize("transport", ["redis", "http"])
def test_a_routed_request_hits_as_predicted(fleet, model, transport):
    tokens = prompt(f"routed over {transport}")
    send_directly(fleet, model, {"prompt": tokens})
    catch_up(fleet)
    router = fleet.routers[transport]
    reply = router.complete(tokens, model=model)
    assert (reply.headers["x-warmroute-reason"], reply.headers["x-warmroute-predicted-tokens"]) == ("cache_match", "64")
    assert router.record(reply)["cached_tokens"] == 64
    problems = {worker_id: each["problems"] for worker_id, each in router.workers().items()}
    if fleet.publisher is RELEASED:  # as the changelog says, its worker tokenizes some texts differently, and is asked
        [difference] = problems.pop(fleet.worker.id)
        assert "its tokenizer is not the router's" in difference
        assert router.workers()[fleet.worker.id]["tokenizer"] == "engine"
    assert not any(problems.values())


def test_a_fleet_pin_is_made_and_removed_on_the_worker(fleet):
    def pinned_tokens():
        return [pin["tokens"] for pin in fleet.worker.get("/cache/pins")["pins"]]

    pins_url = f"{fleet.routers['http'].admin_url}/pins"
    added = http.post(pins_url, json={"name": "ids", "model": "m", "prompt": prompt("pinned")}).json()
    assert (added["actual"], pinned_tokens()) == (1, [64])
    http.delete(f"{pins_url}/ids")
    wait_for(lambda: pinned_tokens() == [])
