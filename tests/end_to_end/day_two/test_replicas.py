"""The commands, against two routers that share one Redis."""

import contextlib
import json
from types import SimpleNamespace

import pytest

from router.cli.main import main
from tests.support.processes import Redis, Router, wait_for
from tests.support.traffic import tokens
from tests.support.zmq_engine import ZmqEngine


@pytest.fixture(scope="module")
def pair():
    with contextlib.ExitStack() as stack:
        redis, *engines = (stack.enter_context(kind()) for kind in (Redis, ZmqEngine, ZmqEngine))
        flags = "--redis-url", redis.url, "--worker-urls", *(engine.url for engine in engines)
        routers = [stack.enter_context(Router(*flags)) for _ in range(2)]
        for router in routers:
            wait_for(lambda: router.ready(2).get("/stats")["routers"] == 2)  # noqa: B023
        yield SimpleNamespace(redis=redis, routers=routers, engines=engines)


@pytest.fixture
def run(capsys):
    def command(router, *words, status=0):
        assert main([*words, "--admin-url", getattr(router, "admin_url", router)]) == status
        return "".join(capsys.readouterr())

    return command


def test_explain_asks_each_router_and_says_what_it_takes(pair, run):
    first, second = pair.routers
    request_id = second.record(second.complete(tokens(1, 70)))["id"]
    assert "2 routers knows only its own" in run(first, "explain", request_id, status=1)
    assert "was served in" in run(f"{first.admin_url},{second.admin_url}", "explain", request_id)
    assert """warmroute explain '{"messages": """ in run(first, "explain", "Name three rivers.", status=1)
    assert "printable ASCII" in run(first, "status", "--admin-token", "sésame", status=2)


def test_status_adds_up_the_routers_hits(pair, run):
    first, second = pair.routers
    first.complete(tokens(2, 70))
    own_tokens = [router.get("/stats")["prompt_tokens"] for router in (first, second)]
    wait_for(lambda: f"of {sum(own_tokens)} on all 2 routers" in run(second, "status"))


def test_a_session_that_one_router_removes_is_placed_afresh_by_the_other(pair, run):
    first, second = pair.routers

    def reason(router):
        reply = router.post("/v1/completions", {"model": "m", "prompt": "Hi"}, headers={"x-session-id": "a/b"})
        return reply.headers["x-warmroute-reason"]

    assert [reason(first) == "session" for _ in range(2)] == [False, True]
    wait_for(lambda: json.loads(run(second, "sessions", "list", "--json"))["sessions"])
    assert [run(second, "sessions", "remove", "a/b")[:7] for _ in range(2)] == ["Removed", "There i"]
    wait_for(lambda: "no sessions" in run(first, "sessions", "list"))
    assert [reason(first) == "session" for _ in range(2)] == [False, True]


def test_a_local_drain_needs_no_redis(pair, run):
    """It ends Redis, so it comes last."""
    (first, second), worker = pair.routers, pair.engines[0].id
    pair.redis.kill()
    assert "--local" in run(first, "drain", worker, status=1)
    run(first, "drain", worker, "--local", "--wait")
    assert [router.workers()[worker]["state"] for router in (first, second)] == ["draining", "ready"]
    assert {first.complete(tokens(seed, 5)).headers["x-warmroute-worker"] for seed in range(6)} == {pair.engines[1].id}
    assert "A drain holds on this router only" in run(first, "status")
    run(first, "undrain", worker, "--local")
    assert first.workers()[worker]["state"] == "ready"
