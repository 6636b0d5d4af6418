"""A hold, a reset and a release on real engines."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.live.engines import MODEL_NAME
from tests.support.processes import wait_for
from tests.support.traffic import tokens


def cached(reply):
    return (reply.raise_for_status().json()["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)


@pytest.mark.timeout(1200)
def test_a_release_and_a_reset_leave_nothing_cached_and_nothing_predicted(fleet, model):
    with fleet.router("--model", model) as router, ThreadPoolExecutor() as pool:
        prompt = tokens("weights", 300)

        def ask(**fields):
            return router.complete(prompt, model=MODEL_NAME, **fields)

        def warm():
            wait_for(lambda: int(ask().headers["x-warmroute-predicted-tokens"]) >= 256)
            assert cached(ask()) >= 256

        warm()
        running = pool.submit(ask, max_tokens=150, ignore_eos=True)
        wait_for(lambda: any(worker["in_flight"] for worker in router.workers().values()))
        held = router.cli("weights", "hold")
        assert held.returncode == 0 and running.result(1).status_code == 200, held.stderr
        waiting = pool.submit(ask)
        assert json.loads(router.cli("weights", "show", "--json").stdout)["weights"][0]["held"] and not waiting.done()
        released = router.cli("weights", "release", "--version", "step-1")
        assert released.returncode == 0, released.stderr
        reply = waiting.result()
        assert reply.headers["x-warmroute-weights-version"] == "step-1"
        assert (cached(reply), reply.headers["x-warmroute-predicted-tokens"]) == (0, "0")

        warm()
        assert router.cli("cache", "reset").returncode == 0
        reply = ask()
        assert (cached(reply), reply.headers["x-warmroute-predicted-tokens"]) == (0, "0")
    fleet.redis.client.flushall()  # later routers would inherit the version
