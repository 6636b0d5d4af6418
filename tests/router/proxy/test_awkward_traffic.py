"""Traffic that has troubled other routers: unstable templates, huge prompts beside streams, gzip and aborts."""

import asyncio
import json
import zlib
from os.path import commonprefix
from pathlib import Path

import pytest
from aiohttp import web

from router.config.reader import parse_models
from tests.support.fed_stand_in import FedStandIn, hold_streams
from tests.support.rollouts import model, pool
from tests.support.stand_in import StandIn, live_router, sse, until
from tests.support.traffic import words
from worker.engines import VLLM
from worker.protocol.feed import Tier
from worker.protocol.hashing import block_hashes, unpack_tokens
from worker.rendering.renderer import Renderer

CHAT = "/v1/chat/completions"
DROPS_OLD_THINKING = Path(__file__).parents[2] / "fixtures/templates/tools.jinja"


@pytest.mark.parametrize("thinking", [True, False])
async def test_a_template_that_rewrites_earlier_turns_earns_only_the_real_common_prefix(enter, smollm2, thinking):
    renderer = Renderer.load(smollm2, str(DROPS_OLD_THINKING))
    workers = {worker.id: worker for worker in [await enter(FedStandIn(engine="vllm")) for _ in range(3)]}
    router = await enter(live_router(list(workers.values()), renderer))
    call = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    thought = {"reasoning_content": words(2, 60)} if thinking else {}
    turns = [
        [{"role": "user", "content": words(1, 205)}],
        [
            {"role": "assistant", "content": words(3, 60), "tool_calls": [call]} | thought,
            {"role": "tool", "tool_call_id": "c1", "content": words(4, 60)},
        ],
        [{"role": "assistant", "content": words(5, 20)}, {"role": "user", "content": words(6, 20)}],
    ]
    messages, prompts, homes = [], [], set()
    for turn in turns:
        messages += turn
        body = {"messages": messages, "chat_template_kwargs": {"enable_thinking": thinking}}
        prompt = list(unpack_tokens(renderer.prompts(CHAT, body, VLLM.chat)[0].tokens))
        shared = max((len(commonprefix([prompt, earlier])) for earlier in prompts), default=0)  # noqa: RUF071 (tokens)
        divergence = (await router.admin("/explain", body))["divergence"]
        reply = await router.post(body, CHAT)
        assert int(reply.headers["x-warmroute-predicted-tokens"]) == shared // 16 * 16
        homes.add(home := reply.headers["x-warmroute-worker"])
        workers[home].feed.record(dict.fromkeys(block_hashes(prompt), Tier.DEVICE), False)
        prompts.append(prompt)
    assert len(homes) == 1
    if thinking:  # they part where the first answer began
        assert divergence["position"] == shared < len(prompts[0]) and divergence["rejoined_tokens"] > 60
    else:
        assert shared > len(prompts[1]) - 16


async def test_300_streams_and_huge_prompts_run_together_under_an_alias_with_no_tokenizer(enter, caplog):
    workers = [await enter(StandIn()) for _ in range(2)]
    gate = hold_streams(*workers)
    models = parse_models([model(pool("only", *workers), aliases=["nickname"])])
    router = await enter(live_router([], None, models=models))
    prompts = [f"{number} " + "word " * (100_000 if number % 100 == 0 else 20) for number in range(303)]
    calls = [asyncio.create_task(router.post({"model": "nickname", "prompt": p, "stream": True})) for p in prompts]
    await until(lambda: sum(worker.open_requests for worker in workers) == len(prompts))
    assert (await router.session.get(f"{router.url}/health")).status == 200
    gate.set()
    assert {reply.data for reply in await asyncio.gather(*calls)} == {sse({"choices": []}, b"[DONE]")}
    assert {json.loads(body)["model"] for worker in workers for _, body in worker.received} == {"m"}
    assert caplog.text.count("has no tokenizer") == 1


async def test_streams_and_health_go_on_while_a_huge_prompt_is_being_tokenized(fleet, renderer, monkeypatch):
    router, worker = await fleet()
    loop, begun, resumed, prompts = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event(), Renderer.prompts

    def slowly(self, path, body, *more, **options):
        if len(body["prompt"]) > 100_000:
            loop.call_soon_threadsafe(begun.set)
            asyncio.run_coroutine_threadsafe(resumed.wait(), loop).result(
                10
            )  # which the event loop itself could not do
        return prompts(self, path, body, *more, **options)

    monkeypatch.setattr(Renderer, "prompts", slowly)
    hold_streams(worker).set()
    huge = asyncio.create_task(router.post({"prompt": "word " * 100_000}))
    await until(begun.is_set)
    assert (await router.session.get(f"{router.url}/health")).status == 200
    assert (await router.post({"prompt": "small", "stream": True})).data.endswith(sse(b"[DONE]"))
    assert not huge.done()
    resumed.set()
    assert (await huge).status == 200


async def test_a_gzipped_stream_passes_each_event_before_the_next_is_sent(fleet):
    router, worker = await fleet()
    seen, packer, unpacker = asyncio.Event(), zlib.compressobj(wbits=31), zlib.decompressobj(wbits=31)

    async def respond(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Content-Encoding": "gzip"})
        await response.prepare(request)
        await response.write(packer.compress(sse({"n": 1})) + packer.flush(zlib.Z_SYNC_FLUSH))
        await seen.wait()
        await response.write(packer.compress(sse(b"[DONE]")) + packer.flush())
        return response

    worker.answer, first = respond, b""
    body, headers = {"prompt": "hello", "stream": True}, {"Accept-Encoding": "gzip"}
    async with (
        asyncio.timeout(15),
        router.session.post(f"{router.url}/v1/completions", json=body, headers=headers) as reply,
    ):
        while first != sse({"n": 1}):
            first += unpacker.decompress(await reply.content.readany())
        seen.set()
        assert unpacker.decompress(await reply.read()) == sse(b"[DONE]") and unpacker.eof


async def test_a_worker_that_restarts_after_many_aborts_gets_a_normal_share(enter, renderer):
    workers = [await enter(FedStandIn()) for _ in range(2)]
    router = await enter(live_router(workers, renderer))
    hold_streams(*workers)

    async def hold(seeds):
        calls = [asyncio.create_task(router.post({"prompt": words(seed, 50), "stream": True})) for seed in seeds]
        await until(lambda: sum(worker.open_requests for worker in workers) == len(calls))
        shares = [worker.open_requests for worker in workers]
        for call in calls:
            call.cancel()
        await until(lambda: not any(worker.open_requests for worker in workers))
        return shares

    await hold(range(100))
    workers[1].restart()
    kv_cache = router.app.fleet.members[workers[1].url].view.kv_cache
    await until(lambda: kv_cache.index and kv_cache.index.epoch == workers[1].feed.log.epoch)
    assert await router.in_flight() == 0
    assert min(await hold(range(100, 160))) >= 20
