"""Replies whose count of cached tokens means something else on one engine than on another."""

import pytest
from aiohttp import web

from tests.support.fed_stand_in import FedStandIn
from tests.support.stand_in import live_router, until
from tests.support.traffic import tokens
from worker.engines import SGLANG, VLLM
from worker.protocol.feed import Tier
from worker.protocol.hashing import block_hashes


def answering(usage):
    async def answer(_):
        return web.json_response({"usage": usage})

    return answer


@pytest.mark.parametrize(("engine", "unknown_tokens"), [("sglang", 100), ("vllm", 200)])
async def test_sglang_leaves_out_a_count_of_zero_once_it_has_shown_that_it_counts(
    enter, renderer, engine, unknown_tokens
):
    worker = await enter(FedStandIn(engine=engine))
    router = await enter(live_router([worker], renderer))
    for usage in ({"input_tokens": 100}, {"input_tokens": 36, "cache_read_input_tokens": 64}, {"input_tokens": 100}):
        worker.answer = answering(usage)
        await router.post({"messages": [{"role": "user", "content": "Hi"}]}, "/v1/messages")
    stats = await router.admin("/stats")
    assert (stats["missed_tokens"]["unknown"], stats["hit_rate"]) == (unknown_tokens, 64 / (300 - unknown_tokens))


@pytest.mark.parametrize(
    ("fields", "on_vllm", "on_sglang"),
    [
        ({"prompt_logprobs": 0}, True, False),
        ({"echo": True, "logprobs": 1}, True, True),
        ({"echo": True, "logprobs": 0}, True, False),
        ({"echo": True, "messages": []}, True, False),
        ({"echo": True}, False, False),
        ({"logprobs": 5, "prompt_logprobs": None}, False, False),
    ],
)
def test_the_prompts_logprobs_skip_the_cache(fields, on_vllm, on_sglang):
    assert (VLLM.skips_cache(fields), SGLANG.skips_cache(fields)) == (on_vllm, on_sglang)


async def test_a_request_that_skips_the_cache_is_promised_no_hit_and_is_no_drift(enter, renderer):
    worker, prompt = FedStandIn(engine="vllm"), tokens(1, 100)
    worker.feed.publish(dict.fromkeys(block_hashes(prompt), Tier.DEVICE), False)
    router = await enter(live_router([await enter(worker)], renderer))
    for _ in range(5):
        reply = await router.post({"prompt": prompt, "prompt_logprobs": 1})
        assert reply.headers["x-warmroute-predicted-tokens"] == "0"
    drift = router.app.fleet.members[worker.url].view.kv_cache.drift
    await until(lambda: drift.checked == 5)
    assert (drift.counts, (await router.admin("/explain", {"prompt": prompt}))["predicted_tokens"]) == ({}, 96)
