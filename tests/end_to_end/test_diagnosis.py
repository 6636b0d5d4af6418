"""Why tokens missed, on real workers."""

import contextlib
import json

import pytest

from tests.support.processes import Router, Worker, http
from tests.support.traffic import cached, events, tokens, words

CHAT_TOKENS = 65
FITS_20_CHATS = 20 * 64 + 16


@pytest.fixture
def single(start, tiny_model):
    def launch(*flags):
        worker = start(Worker(tiny_model, *flags))
        return start(Router("--worker-urls", worker.url, "--model", tiny_model)).ready(), worker

    return launch


def causes(router, reply):
    record = router.record(reply)
    assert record["cached_tokens"] + sum(record["missed_tokens"].values()) == record["prompt_tokens"]
    return {cause: count for cause, count in record["missed_tokens"].items() if count}


def play(router, worker, seeds):
    for seed in seeds:
        router.caught_up(worker)
        causes(router, router.complete(tokens(seed, CHAT_TOKENS)))
    return worker.get("/cache/stats"), router.get("/stats")


def test_only_cycling_more_than_fits_is_thrash_and_the_estimate_holds(single):
    router, worker = single("--cache-tokens", FITS_20_CHATS, "--eviction", "lru")
    few, many, unique = list(range(10)) * 3, list(range(100, 130)) * 3, list(range(200, 260))
    own, fleet = play(router, worker, few)
    assert (own["thrashing"], own["evicted_blocks"], fleet["thrashing"]) == (False, 0, False)
    own, fleet = play(router, worker, many)
    assert own["thrashing"] and fleet["thrashing"]
    assert own["thrash_tokens"] == fleet["missed_tokens"]["evicted"] == 60 * 64
    later, fleet = play(router, worker, unique)
    assert later["evicted_blocks"] > own["evicted_blocks"] and later["thrash_tokens"] == own["thrash_tokens"]
    assert not later["thrashing"] and not fleet["thrashing"]
    assert fleet["cached_tokens"] + sum(fleet["missed_tokens"].values()) == fleet["prompt_tokens"] == 180 * CHAT_TOKENS

    doubled, _ = play(*single("--cache-tokens", 2 * FITS_20_CHATS, "--eviction", "lru"), few + many + unique)
    assert doubled["hit_rate"] > later["hit_rate"] + 0.2
    assert later["estimated_hit_rate"]["2x"] == pytest.approx(doubled["hit_rate"], abs=0.05)


def test_only_a_full_cache_shows_a_cost_of_eviction(single):
    router, worker = single("--cache-tokens", 4 * 64 + 16)
    evictions = []
    for seed in range(6):
        router.caught_up(worker)
        [candidate] = router.record(router.complete(tokens(seed, CHAT_TOKENS)))["workers"]
        assert sum(candidate["terms_s"].values()) == pytest.approx(candidate["cost_s"])
        evictions.append(candidate["terms_s"]["eviction"] > 0)
    assert evictions == [False] * 4 + [True] * 2


def test_unique_prompts_an_overloaded_worker_and_a_stale_index_read_differently(start, tiny_model):
    workers = [start(Worker(tiny_model)) for _ in range(2)]
    router = start(Router("--worker-urls", *(worker.url for worker in workers), "--model", tiny_model)).ready(2)
    first = router.complete(tokens(1, 200))
    assert causes(router, first) == {"new": 192, "partial_block": 8}

    holder, other = sorted(workers, key=lambda worker: worker.id != first.headers["x-warmroute-worker"])
    holder.complete(tokens(2, 2000))
    router.caught_up(holder)
    busy = {"prompt": tokens(2, 2000), "max_tokens": 6000, "ignore_eos": True, "stream": True}
    with contextlib.ExitStack() as stack:
        for _ in range(12):
            stack.enter_context(http.stream("POST", f"{router.url}/v1/completions", json=busy))
        moved = router.complete(tokens(1, 20) + tokens(3, 180))
    assert moved.headers["x-warmroute-worker"] == other.id
    assert causes(router, moved) == {"elsewhere": 16, "new": 176, "partial_block": 8}
    assert "another worker holds more" in router.cli("explain", moved.headers["x-request-id"]).stdout

    # A blind router: it cannot read this worker's feed, so it does not hear of the reset.
    guarded = start(Worker(tiny_model, "--admin-token", "secret"))
    blind = start(Router("--worker-urls", guarded.url, "--model", tiny_model)).ready()
    assert "--worker-admin-token" in blind.workers()[guarded.id]["problems"][0]
    blind.complete(tokens(1, 200))
    guarded.post("/reset_prefix_cache", headers={"Authorization": "Bearer secret"})
    assert causes(blind, blind.complete(tokens(1, 200))) == {"stale": 192, "partial_block": 8}


def test_explain_points_out_near_misses_without_their_text(single):
    router, worker = single()
    router.complete(tokens(1, 10) + tokens(2, 50))
    body = {"prompt": tokens(1, 10) + tokens(3, 50)}
    before = router.get("/stats"), worker.get("/cache/blocks")
    said = router.cli("explain", "-", input=json.dumps(body)).stdout
    assert "first 10 tokens with a recent prompt. That is less than one block of 16" in said
    assert (router.get("/stats"), worker.get("/cache/blocks")) == before

    for minute in range(6):
        system = f"{words(1, 17)} The time is 10:{minute:02}. {words(2, 400)}"
        reply = router.post(
            "/v1/chat/completions", {"messages": [{"role": "system", "content": system}], "max_tokens": 1}
        )
    said = router.cli("explain", reply.headers["x-request-id"]).stdout
    [unstable] = router.get("/stats")["unstable_prefixes"]
    assert 20 < unstable["position"] < 32 and f"recent prompts diverge near token {unstable['position']}" in said
    assert "10:0" not in said and words(2, 2) not in said + router.log

    for length, hit in ((31, 16), (32, 16), (33, 32)):
        reply = router.complete(tokens(1, 10) + tokens(2, length - 10))
        assert int(reply.headers["x-warmroute-predicted-tokens"]) == cached(reply) == hit


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
def test_a_stream_reports_the_same_mixed_hit_as_a_whole_reply(single, path):
    router, worker = single("--cache-tokens", 256, "--host-cache-tokens", 1024)
    text = words(1, 130)
    body = {"prompt": text} if path == "/v1/completions" else {"messages": [{"role": "user", "content": text}]}
    body |= {"max_tokens": 6, "temperature": 0, "return_cached_tokens_details": True}

    def half_offloaded():
        worker.post("/reset_prefix_cache")
        cold = worker.post(path, body).json()
        worker.complete(tokens(2, 176))
        router.caught_up(worker)
        return cold

    cold = half_offloaded()
    [offer] = router.explain(body)["workers"]
    whole = router.post(path, body).json()
    details = whole["usage"]["prompt_tokens_details"]["cached_tokens_details"]
    assert details["device"] == 80 and details["host"] == offer["host_tokens"] > 0
    assert whole["choices"] == cold["choices"] and whole["sglext"] == {"cached_tokens_details": details}
    for server in (worker, router):
        half_offloaded()
        *_, sglext, usage = events(
            server.post(path, body | {"stream": True, "stream_options": {"include_usage": True}})
        )
        assert (sglext["sglext"], usage["usage"]) == (whole["sglext"], whole["usage"])
