"""What only stock engines serve: stored responses, images, adapters and templates that a request brings."""

import itertools

import pytest
from aiohttp import web

from tests.support.fed_stand_in import FedStandIn
from tests.support.stand_in import StandIn, live_router, open_stream, sse, until
from tests.support.traffic import tokens, words
from worker.engines import SGLANG, VLLM
from worker.protocol.feed import Tier
from worker.protocol.hashing import block_hashes, unpack_tokens

CHAT = "/v1/chat/completions"


def placed(reply):
    assert reply.status == 200, reply.data
    return reply.headers["x-warmroute-worker"], int(reply.headers["x-warmroute-predicted-tokens"])


@pytest.mark.parametrize("stream", [False, True])
async def test_a_stored_response_returns_to_the_worker_that_made_it(fleet, stream):
    router, *workers = await fleet(3, policy="round_robin")
    numbers = itertools.count()

    async def answer(request):
        stored = {"id": f"resp_{next(numbers)}", "max_output_tokens": 5}
        if not stream:
            return web.json_response(stored)
        response = await open_stream(request)
        for kind in ("response.created", "response.completed"):
            await response.write(f"event: {kind}\n".encode() + sse({"type": kind, "response": stored}))
        return response

    for worker in workers:
        worker.answer = answer
    home, _ = placed(await router.post({"input": "one"}, "/v1/responses"))
    for number in range(3):
        assert (
            placed(await router.post({"input": "on", "previous_response_id": f"resp_{number}"}, "/v1/responses"))[0]
            == home
        )
    async with router.session.get(f"{router.url}/v1/responses/resp_2") as fetched:
        assert fetched.headers["x-warmroute-worker"] == home


async def test_an_image_keeps_affinity_and_another_earns_credit_only_before_it(fleet):
    router, *workers = await fleet(3)

    def body(image):
        picture = {"type": "image_url", "image_url": {"url": f"{workers[0].url}/v1/image{image}"}}
        parts = [picture, {"type": "text", "text": words(2, 200)}]
        return {"messages": [{"role": "system", "content": words(1, 100)}, {"role": "user", "content": parts}]}

    home, _ = placed(await router.post(body(1), CHAT))
    again = placed(await router.post(body(1), CHAT))
    assert again[0] == home and again[1] > 300
    assert 96 <= (await router.admin("/explain", body(2)))["best_tokens"] < 160
    assert {request.path for worker in workers for request, _ in worker.received} == {CHAT}


async def test_each_engine_is_matched_on_its_own_rendering(enter, renderer):
    body = {"messages": [{"role": "user", "content": [{"type": "text", "text": words(n, 50)} for n in range(3)]}]}
    workers = [await enter(FedStandIn(engine=engine)) for engine in ("vllm", "sglang")]
    chains = [block_hashes(unpack_tokens(renderer.prompts(CHAT, body, each.chat)[0].tokens)) for each in (VLLM, SGLANG)]
    for worker, chain in zip(workers, chains, strict=True):
        worker.feed.publish(dict.fromkeys(chain, Tier.DEVICE), False)
    router = await enter(live_router(workers, renderer))
    held = [worker["cached_tokens"] for worker in (await router.admin("/explain", body))["workers"]]
    assert chains[0][-1] != chains[1][-1] and min(held) >= 16 * (len(chains[0]) - 1)


async def test_a_template_that_the_router_lacks_is_tokenized_by_the_engine_within_a_budget(enter, renderer):
    worker, calls = FedStandIn(engine="vllm"), []

    async def tokenize(request):
        body = await request.json()
        if "chat_template" not in body:
            path = CHAT if "messages" in body else "/v1/completions"
            return web.json_response({"tokens": list(unpack_tokens(renderer.prompts(path, body, VLLM.chat)[0].tokens))})
        calls.append(body)
        await until(lambda: body == bodies[0])
        return web.json_response({"tokens": tokens(1, 100)})

    worker.app.add_routes([web.post("/tokenize", tokenize)])
    worker.feed.publish(dict.fromkeys(block_hashes(tokens(1, 100)), Tier.DEVICE), False)
    router = await enter(live_router([await enter(worker)], renderer, tokenize_budget_s=0.5))
    bodies = [{"messages": [{"role": "user", "content": text}], "chat_template": "{{ messages }}"} for text in "ab"]
    assert [placed(await router.post(body | {"n": 1}, CHAT))[1] for body in bodies] == [96, 0]
    assert calls[0] == bodies[0] and calls[-1] == bodies[1]
    assert (await router.admin("/stats"))["unrendered_requests"] == {CHAT: 1}


async def test_an_adapter_has_its_own_cache_on_the_workers_that_serve_it(enter, renderer, monkeypatch):
    monkeypatch.setattr("router.fleet.health.INTERVAL_S", 0.05)
    base, tuned = await enter(StandIn()), await enter(StandIn())
    tuned.adapters = {"x": "/weights/1", "y": "/weights/y"}
    router = await enter(live_router([base, tuned], renderer))

    async def send(model):
        return placed(await router.post({"model": model, "prompt": tokens(1, 200)}))

    await send("m")
    assert [await send(model) for model in ("x", "x", "y")] == [(tuned.id, 0), (tuned.id, 192), (tuned.id, 0)]
    tuned.adapters["x"] = "/weights/2"
    member = router.app.fleet.members[tuned.url]
    await until(lambda: member.adapters["x"] == "/weights/2")
    assert await send("x") == (tuned.id, 0)
