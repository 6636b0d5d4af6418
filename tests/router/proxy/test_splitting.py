"""Split requests. The vLLM stand-ins answer with recordings of 0.32, and the SGLang ones act as its source says."""

import asyncio
import gzip
import json
import time
from functools import partial
from pathlib import Path

import pytest
from aiohttp import web

from router.proxy import split_sender
from tests.support.rollouts import QUICK, model, models, pool
from tests.support.stand_in import StandIn, failing, live_router, open_stream, sse, until
from tests.support.traffic import words

RECORDINGS = Path(__file__).parents[2] / "fixtures/vllm-0.32-nixl"
CHAT = "/v1/chat/completions"
PREFILL_WORKER = "x-warmroute-prefill-worker"
BODY = {"model": "smol", "messages": [{"role": "user", "content": "hello"}]}


def recorded(case, name):
    [file] = (RECORDINGS / case).glob(f"{name}.*")
    return file.read_bytes()


def replaying(case, leg):
    async def answer(_):
        body = recorded(case, f"{leg}.reply")
        return web.Response(body=body, content_type="application/json" if body[:1] == b"{" else "text/event-stream")

    return answer


def bodies(engine):
    return [json.loads(body) for _, body in engine.received]


async def server_info(port, _):
    return web.json_response({"disaggregation_bootstrap_port": port})


async def hang(_):
    await asyncio.Future()


@pytest.fixture
def split(enter, renderer):
    async def start(owner="vllm", prefills=1, decodes=1, case="chat", **settings):
        engines = [StandIn("smol", owner) for _ in range(prefills + decodes)]
        for number, engine in enumerate(engines):
            engine.answer = replaying(case, "1-prefill" if number < prefills else "2-decode")
            engine.app.router.add_get("/server_info", partial(server_info, 9000 + number))
            await enter(engine)
        urls = [engine.url for engine in engines]
        settings = {"split": "always", "prefill_urls": urls[:prefills], "decode_urls": urls[prefills:]} | settings
        router = await enter(live_router([], renderer, **settings))
        await until(lambda: len(router.app.fleet.ready()) == len(engines))
        return router, *engines

    return start


@pytest.mark.parametrize(
    ("case", "path"),
    [("chat", CHAT), ("chat-stream", CHAT), ("messages", "/v1/messages"), ("responses", "/v1/responses")],
)
async def test_both_legs_are_those_that_vllm_was_recorded_to_serve(split, case, path):
    router, prefill, decode = await split(case=case, stream_usage=False)
    expected = [json.loads(recorded(case, f"{leg}.request")) for leg in ("1-prefill", "2-decode")]
    body = {name: value for name, value in expected[1].items() if name != "kv_transfer_params"}
    reply = await router.post(gzip.compress(json.dumps(body).encode()), path, headers={"Content-Encoding": "gzip"})
    assert (reply.data, reply.headers[PREFILL_WORKER]) == (recorded(case, "2-decode.reply"), prefill.id)
    [first] = bodies(prefill)
    assert (first.pop("stream_options", None), first.pop("store", False)) == (None, False)
    assert [first, *bodies(decode)] == expected
    assert await router.in_flight() == 0


async def test_every_limit_of_the_prefill_leg_is_capped(split):
    router, prefill, decode = await split()
    limits = {"max_completion_tokens": 50, "min_tokens": 20}
    await router.post(BODY | limits, CHAT)
    assert {"max_tokens": 1, "max_completion_tokens": 1, "min_tokens": 0}.items() <= bodies(prefill)[0].items()
    assert limits.items() <= bodies(decode)[0].items()


@pytest.mark.parametrize("fields", [{"n": 2}, {"prompt_logprobs": 1}, {"use_beam_search": True}])
async def test_what_vllm_cannot_hand_over_is_served_unsplit(split, fields):
    router, prefill, decode = await split()
    assert PREFILL_WORKER not in (await router.post(BODY | fields, CHAT)).headers
    assert (bodies(prefill), bodies(decode)) == ([], [BODY | fields])
    assert 'warmroute_splits_total{result="unsplit"} 1' in await router.admin("/metrics")


@pytest.mark.parametrize("path", [CHAT, "/generate", "/v1/embeddings"])
@pytest.mark.parametrize(
    ("fields", "headers"),
    [
        ({"kv_transfer_params": {"remote_host": "elsewhere"}}, {}),
        ({"bootstrap_host": "elsewhere"}, {}),
        ({"kv_hints": {"actions": []}}, {}),
        ({"vllm_xargs": {"kv_transfer_params": "x"}}, {}),
        ({}, {"X-Override-Bootstrap-Host": "elsewhere"}),
    ],
)
async def test_a_client_names_no_host_for_an_engine_to_dial(split, path, fields, headers):
    router, prefill, decode = await split()
    reply = await router.post(BODY | fields, path, headers=headers)
    assert (reply.status, json.loads(reply.data)["error"]["code"]) == (400, "unsupported_parameter")
    assert not prefill.received and not decode.received


async def without_params(_):
    return web.json_response({"choices": [], "kv_transfer_params": None})


@pytest.mark.parametrize("fault", [failing(500), failing(429), failing(400), without_params])
async def test_after_a_failed_prefill_leg_the_request_is_served_unsplit(split, fault):
    router, prefill, decode = await split()
    prefill.answer = fault
    for _ in range(20):
        assert (await router.post(BODY, CHAT)).status == 200
    assert bodies(decode) == [BODY] * 20
    assert await router.in_flight() == 0
    assert (await router.admin("/workers"))["workers"][1]["problems"] == []


async def test_kv_that_does_not_arrive_is_held_against_the_prefill_worker(split):
    router, prefill, decode = await split()
    serve = decode.answer

    async def answer(request):
        return await (failing(500) if "kv_transfer_params" in await request.json() else serve)(request)

    decode.answer = answer
    for _ in range(6):
        assert (await router.post(BODY, CHAT)).status == 200
    first, second = (await router.admin("/workers"))["workers"]
    assert len(prefill.received) == 3 and "its KV did not arrive" in first["problems"][0] and not second["problems"]
    assert (await router.admin("/stats"))["splits"] == {"fallback": 3, "unsplit": 3}


async def test_parameters_that_may_have_waited_through_a_stall_are_never_sent(split, monkeypatch):
    monkeypatch.setattr(split_sender, "FRESH_SHARE", 0.025)
    router, prefill, decode = await split()
    serve = prefill.answer

    async def answer(request):
        asyncio.get_running_loop().call_soon(time.sleep, 0.8)  # once the reply is in the router's socket
        return await serve(request)

    prefill.answer = answer
    assert (await router.post(BODY, CHAT)).status == 200
    assert bodies(decode) == [BODY] and len(prefill.received) == 1
    assert not any(worker["problems"] for worker in (await router.admin("/workers"))["workers"])


async def test_a_stream_that_does_not_begin_within_the_lease_is_sent_again_unsplit(split, monkeypatch):
    monkeypatch.setattr(split_sender, "TAKEN_SHARE", 0.005)
    router, _, decode = await split(case="chat-stream", stream_usage=False)
    serve = decode.answer

    async def answer(request):
        return await (hang if "kv_transfer_params" in await request.json() else serve)(request)

    decode.answer = answer
    assert (await router.post(BODY | {"stream": True}, CHAT)).data == recorded("chat-stream", "2-decode.reply")


@pytest.mark.parametrize("is_gone", [True, False])
async def test_a_decode_worker_that_dies_leaves_the_prefill_worker_to_serve_alone(split, is_gone):
    router, prefill, decode = await split()

    async def die(request):
        request.transport.abort()
        return await hang(request)

    decode.answer = die
    if is_gone:
        await decode.stop()
    reply = await router.post(BODY, CHAT)
    assert (reply.status, reply.headers["x-warmroute-worker"], bodies(prefill)[-1]) == (200, prefill.id, BODY)


async def test_a_client_that_leaves_ends_the_prefill_leg(split):
    router, prefill, decode = await split()
    prefill.answer = hang
    sending = asyncio.create_task(router.post(BODY, CHAT))
    await until(lambda: prefill.open_requests)
    assert await router.in_flight() == 2
    sending.cancel()
    await until(lambda: not prefill.open_requests)
    assert (await router.in_flight(), decode.received) == (0, [])


async def test_auto_splits_a_long_prompt_only_while_the_decode_worker_is_busy(split):
    router, prefill, decode = await split(split="auto")

    async def is_split(seed, length):
        body = BODY | {"messages": [{"role": "user", "content": words(seed, length)}]}
        return (await router.admin("/explain", body))["prefill_worker"] == prefill.id

    assert not await is_split(1, 8000)
    decode.answer = hang
    streams = [asyncio.create_task(router.post(BODY | {"stream": True}, CHAT)) for _ in range(8)]
    await until(lambda: decode.open_requests == 8)
    assert await is_split(2, 8000) and not await is_split(3, 20)
    for stream in streams:
        stream.cancel()


async def test_sglang_gets_one_body_on_both_legs_at_once(split):
    router, prefill, decode = await split("sglang")
    serve = prefill.answer

    async def once_both_have_it(request):
        await until(lambda: len(decode.received) == len(prefill.received))
        return await serve(request)

    prefill.answer = decode.answer = once_both_have_it
    for _ in range(2):
        assert (await router.post(BODY, CHAT)).headers[PREFILL_WORKER] == prefill.id
    first, second = bodies(prefill)
    assert bodies(decode) == [first, second] and first.pop("bootstrap_room") != second.pop("bootstrap_room")
    assert first == BODY | {"bootstrap_host": "127.0.0.1", "bootstrap_port": 9000}


@pytest.mark.parametrize("has_preamble", [False, True])
@pytest.mark.parametrize("broken_role", ["prefill", "decode"])
async def test_when_an_sglang_leg_fails_the_other_is_ended_and_the_retry_has_a_new_room(
    split, broken_role, has_preamble
):
    router, *engines = await split("sglang", 2, 2, "chat-stream", stream_usage=False)
    rooms = []

    def answering(engine, is_broken):
        serve = engine.answer

        async def answer(request):
            rooms.append((await request.json())["bootstrap_room"])
            if rooms[-1] != rooms[0]:
                return await serve(request)
            if is_broken:
                await until(lambda: len(rooms) == 2)
                await asyncio.sleep(0.02)
                return await failing(500)(request)
            if has_preamble:
                await (await open_stream(request)).write(sse({"choices": [{"delta": {"role": "assistant"}}]}))
            return await hang(request)

        return answer

    for number, engine in enumerate(engines):
        engine.answer = answering(engine, (number < 2) == (broken_role == "prefill"))
    assert (await router.post(BODY | {"stream": True}, CHAT)).data == recorded("chat-stream", "2-decode.reply")
    await until(lambda: not any(engine.open_requests for engine in engines))
    assert len(rooms) == 4 and len(set(rooms)) == 2
    assert [len(each.received) for each in (engines[:2] if broken_role == "prefill" else engines[2:])] == [1, 1]


async def test_sglang_without_a_prefill_worker_says_so(split):
    router, prefill, decode = await split("sglang")
    decode.answer = hang
    await prefill.stop()
    assert (await router.post(BODY, CHAT)).status in (502, 503)
    reply = await router.post(BODY, CHAT)
    assert reply.status == 503 and b"no prefill worker is ready" in reply.data


async def test_workers_of_other_weights_never_share_a_request(enter, renderer, smollm2, tiny_model):
    prefill, decode = [await enter(StandIn("m", "vllm")) for _ in range(2)]
    pools = pool("p", prefill) | {"role": "prefill", "source": str(tiny_model)}, pool("d", decode) | {"role": "decode"}
    router = await enter(live_router([], renderer, models=models(*pools, source=str(smollm2), split="always")))
    await until(lambda: len(router.app.fleet.ready()) == 2)
    assert (await router.post(BODY | {"model": "m"}, CHAT)).status == 200 and not prefill.received
    assert all("its weights" in worker["problems"][-1] for worker in (await router.admin("/workers"))["workers"])


@pytest.mark.parametrize(("answer", "outcome"), [(None, "complete"), (without_params, "rolled_back")])
async def test_a_rollout_of_the_prefill_pool_is_judged_by_its_legs(enter, renderer, answer, outcome):
    blue, green, decode = [await enter(StandIn("m", "vllm")) for _ in range(3)]
    blue.answer = replaying("chat", "1-prefill")
    green.answer = answer or blue.answer
    decoders = pool("d", decode) | {"role": "decode"}
    router = await enter(
        live_router([], renderer, models=models(pool("blue", blue) | {"role": "prefill"}, decoders, split="always"))
    )
    spec = model(pool("green", green) | {"role": "prefill"}, decoders, split="always", rollout=QUICK)
    await router.admin("/rollout", {"models": [spec]})

    async def ended():
        body = {"model": "m", "messages": [{"role": "user", "content": words(len(decode.received), 30)}]}
        assert (await router.post(body, CHAT)).status == 200
        report = await router.admin("/rollout")
        return report["target"] is None and report["state"]

    assert await until(ended, 30) == outcome
