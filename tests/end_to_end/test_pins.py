"""Fleet pins, on real workers."""

import json

import pytest

from tests.support.processes import Router, Worker, http, wait_for
from tests.support.traffic import cached, tokens, words

CACHE_TOKENS = 1024


@pytest.fixture
def fleet(start, redis, tiny_model):
    workers = [start(Worker(tiny_model, "--redis-url", redis.url, "--cache-tokens", CACHE_TOKENS)) for _ in range(2)]
    return start(Router("--redis-url", redis.url, "--model", tiny_model)).ready(2), workers


def chat(seed):
    messages = [{"role": "system", "content": words(seed, 100)}, {"role": "user", "content": words("ask", 30)}]
    return {"messages": messages, "max_tokens": 1}


def pins(router):
    return {pin["name"]: pin for pin in router.get("/pins")["pins"]}


def pinned_blocks(workers):
    return [worker.get("/cache/stats")["pinned_blocks"] for worker in workers]


def test_pins_hold_through_a_flood_a_restart_and_the_loss_of_a_worker(fleet):
    router, workers = fleet
    for seed in range(3):
        added = router.cli("pin", "add", f"p{seed}", "--system", words(seed, 100), "--json")
        assert json.loads(added.stdout)["actual"] == 1, added.stderr

    def all_hit_in_full():
        for worker in live:
            for seed in range(10 * CACHE_TOKENS // 512):
                worker.complete(tokens(seed, 512))
        router.caught_up(*live)
        wait_for(lambda: not any(router.workers()[worker.id]["other_in_flight"] for worker in live))
        for seed in range(3):
            assert cached(router.post("/v1/chat/completions", chat(seed))) >= pins(router)[f"p{seed}"]["tokens"] >= 96

    live = workers
    all_hit_in_full()
    refused = router.cli("pin", "add", "big", "--system", words(9, 600))
    assert refused.returncode == 1 and "pin budget of 512 tokens" in refused.stderr
    assert set(pins(router)) == {"p0", "p1", "p2"}

    holder, other = sorted(workers, key=lambda worker: worker.id not in pins(router)["p0"]["workers"])
    for worker in workers:
        worker.kill()
    wait_for(lambda: pins(router)["p0"]["actual"] == 0)
    holder.start()
    wait_for(lambda: all(pin["workers"] == [holder.id] for pin in pins(router).values()))
    live = [holder]
    all_hit_in_full()

    other.start()
    router.ready(2)
    holder.kill()
    wait_for(lambda: all(pin["workers"] == [other.id] for pin in pins(router).values()))
    live = [other]
    all_hit_in_full()


def test_routers_share_pins_through_redis_and_restore_them_when_it_is_emptied(fleet, redis, start, tiny_model):
    first, workers = fleet
    first.cli("pin", "add", "a/b", "--system", words(1, 100), "--replicas", 3)
    second = start(Router("--redis-url", redis.url, "--model", tiny_model)).ready(2)
    wait_for(lambda: [pin["actual"] for pin in pins(second).values()] == [2])
    assert "a/b   3       2" in second.cli("pin", "list").stdout

    redis.kill()
    refused = http.post(f"{first.admin_url}/pins", json={"name": "late", "prompt": tokens(1, 50)})
    assert (refused.status_code, refused.json()["error"]["code"]) == (503, "redis_unavailable")
    assert [len(worker.get("/cache/pins")["pins"]) for worker in workers] == [1, 1]
    redis.start()
    wait_for(lambda: redis.client.hexists("warmroute:v1:pins", "pin:a/b"))

    assert [second.cli("pin", "remove", "a/b").returncode for _ in range(2)] == [0, 0]
    wait_for(lambda: pins(first) == {} and pinned_blocks(workers) == [0, 0])


def test_a_pin_with_a_ttl_lapses_and_pin_prefix_passes_through_the_router(fleet):
    router, workers = fleet
    body = {"name": "brief", "prompt": tokens(1, 50), "replicas": 2, "ttl_s": 1}
    assert http.post(f"{router.admin_url}/pins", json=body).json()["actual"] == 2
    wait_for(lambda: pins(router) == {} and pinned_blocks(workers) == [0, 0])

    holder = router.complete(tokens(2, 100), pin_prefix=True).headers["x-warmroute-worker"]
    for seed in range(40):
        router.complete(tokens(seed + 10, 512))
    again = router.complete(tokens(2, 100))
    assert (again.headers["x-warmroute-worker"], cached(again)) == (holder, 96)
    assert router.complete(tokens(3, 600), pin_prefix=True).status_code == 409
