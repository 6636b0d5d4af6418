import asyncio
import itertools
import json
from array import array
from subprocess import PIPE

import pytest
from aiohttp import web

from router.tools.simulator.prompts import WORDS, Prompts
from router.tools.simulator.replay import Endpoint, Replay
from router.tools.simulator.results import distinct_tokens, pooled_hit_rate
from router.tools.simulator.trace import Trace, TraceRequest, shrink
from router.tools.simulator.workloads import generate
from tests.support.processes import WARMROUTE
from tests.support.stand_in import StandIn, open_stream, sse, until
from worker.protocol.errors import SetupError

TRACE = shrink(generate("agent", 30), 32)
TOKEN = {"choices": [{"text": "a"}]}


def common(first, second):
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


class Caching(StandIn):
    """A word is a token, and it remembers every prompt, in blocks of 16."""

    def __init__(self):
        super().__init__()
        self.prompts = []

    async def answer(self, request):
        body = await request.json()
        prompt = body["prompt"] if "prompt" in body else body["messages"][0]["content"]
        tokens = prompt.split() if isinstance(prompt, str) else prompt
        shared = max((common(tokens, other) for other in self.prompts), default=0)
        self.prompts.append(tokens)
        usage = {"prompt_tokens": len(tokens), "prompt_tokens_details": {"cached_tokens": shared // 16 * 16}}
        return await stream(request, TOKEN, {"choices": [], "usage": usage}, b"[DONE]")


async def stream(request, *events):
    response = await open_stream(request)
    await response.write(sse(*events))
    return response


async def play(server, trace=TRACE, stop=None, **options):
    replay = Replay(trace, Prompts(trace.block_size, 0), Endpoint(server.url, **options), speed=1e6)
    await replay.run(stop or asyncio.Event())
    return replay.result()


async def command(server, *flags):
    flags = "--url", f"{server.url}/v1/", "--requests", 30, "--shrink", 32, "--speed", 1e6, "--json", *flags
    process = await asyncio.create_subprocess_exec(
        *WARMROUTE, "replay", "agent", *map(str, flags), stdout=PIPE, stderr=PIPE
    )
    out, err = await process.communicate()
    return process.returncode, json.loads(out), err.decode()


def test_each_word_is_one_token_and_prompts_share_exactly_their_common_blocks(renderer):
    assert len(set(WORDS)) == 256
    prompts = Prompts(16, seed=0)
    encoded = [(each, renderer.tokenizer.encode(prompts.text(each, n))) for n, each in enumerate(TRACE.requests)]
    assert [len(tokens) for _, tokens in encoded] == [each.prompt_tokens for each in TRACE.requests]
    for (first, first_tokens), (second, second_tokens) in itertools.combinations(encoded, 2):
        shared_blocks = common(first.blocks, second.blocks)
        assert common(first_tokens, second_tokens) // 16 == shared_blocks


@pytest.mark.parametrize("options", [{}, {"token_ids": True}, {"chat": True}])
async def test_an_unlimited_cache_hits_what_the_trace_shares(enter, options):
    server = await enter(Caching())
    document = (await play(server, **options)).document()
    assert (document["completed"], document["failed"]) == (30, 0)
    assert document["hit_rate"] == pooled_hit_rate(TRACE, distinct_tokens(TRACE)) > 0.5
    assert {request.path for request, _ in server.received} == {
        "/v1/chat/completions" if "chat" in options else "/v1/completions"
    }
    bodies = [json.loads(body) for _, body in server.received]
    assert sorted(body["max_tokens"] for body in bodies) == sorted(each.output_tokens for each in TRACE.requests)
    assert all(body["ignore_eos"] and body["stream_options"]["include_usage"] for body in bodies)
    assert isinstance(bodies[0].get("prompt"), list) == ("token_ids" in options)


async def test_no_request_waits_for_another_and_no_count_means_unknown(enter):
    async def answer(request):
        await until(lambda: len(server.received) == 120)
        return await stream(request, TOKEN, {"usage": {"prompt_tokens": 9}}, b"[DONE]")

    server = await enter(StandIn())
    server.answer = answer
    document = (await play(server, shrink(generate("chat", 120), 32))).document()
    assert (document["completed"], document["unknown_hits"], document["hit_rate"]) == (120, 120, None)


async def test_failures_are_counted_by_cause(enter):
    async def refuse(_):
        return web.Response(status=429)

    async def cut(request):
        response = await stream(request, TOKEN)
        request.transport.close()
        return response

    server = await enter(StandIn())
    answers = [
        refuse,
        cut,
        server.answer,
        lambda request: stream(request, TOKEN),
        lambda request: stream(request, TOKEN, {"error": {"message": "lost"}}, b"[DONE]"),
        lambda request: stream(request, b"{", b"[DONE]"),
        lambda request: stream(request, {"choices": [{"delta": {"role": "assistant", "content": ""}}]}, b"[DONE]"),
        lambda request: stream(request, {"choices": [{"text": "a", "finish_reason": "length"}]}),
    ]
    server.answer = lambda request: answers.pop()(request)
    result = await play(server, shrink(generate("chat", len(answers)), 32))
    assert result.failures == {"http_429": 1, "broken_stream": 2, "bad_reply": 3, "error_event": 1}
    assert len(result.served) == 1


async def test_a_silent_server_times_out_and_a_stop_gives_up_the_rest(enter):
    server = await enter(StandIn())
    stop = asyncio.Event()
    server.answer = lambda _: asyncio.Future()
    assert (await play(server, timeout_s=0.05)).failures == {"timeout": 30}
    server.answer = lambda _: stop.set() or asyncio.Future()
    assert (await play(server, stop=stop)).failures == {"interrupted": 30}


async def test_a_refused_key_is_found_before_the_run(enter):
    @web.middleware
    async def refuse(request, handler):
        return web.Response(status=401)

    server = StandIn()
    server.app.middlewares.append(refuse)
    with pytest.raises(SetupError, match="--api-key"):
        await play(await enter(server), api_key="wrong")


async def test_a_server_that_is_gone_gets_one_line():
    async with StandIn() as server:
        pass
    process = await asyncio.create_subprocess_exec(*WARMROUTE, "replay", "chat", "--url", server.url, stderr=PIPE)
    [line] = (await process.communicate())[1].decode().splitlines()
    assert (process.returncode, "cannot reach" in line) == (2, True)


async def test_fresh_prompts_find_nothing_of_an_earlier_run(enter, tmp_path):
    server = await enter(Caching())
    status, cold, errors = await command(server, "--api-key", "secret", "--report", tmp_path / "live.html")
    assert (status, errors, cold["simulated"]) == (0, "", False)
    assert {request.headers["Authorization"] for request, _ in server.received} == {"Bearer secret"}
    assert f"{cold['hit_rate']:.1%}" in (tmp_path / "live.html").read_text()
    _, warm, _ = await command(server)
    _, fresh, _ = await command(server, "--fresh-prompts")
    assert cold["unlimited_hit_rate"] == cold["hit_rate"] == fresh["hit_rate"] < warm["hit_rate"]


async def test_a_run_in_which_nothing_completes_fails_and_says_why(enter):
    status, document, errors = await command(await enter(StandIn()))
    assert (status, document["failures"], "streamed no token" in errors) == (1, {"bad_reply": 30}, True)


async def test_a_session_waits_for_each_reply_and_ends_at_a_failure(enter):
    async def answer(request):
        body = await request.json()
        if len(body["prompt"]) == 5:
            return web.Response(status=500)
        return await stream(request, TOKEN, {"usage": {"completion_tokens": 3}}, b"[DONE]")

    server = await enter(StandIn())
    server.answer = answer
    turns = [(1, 0, None), (4, 1, None), (2, 0, 20_000), (5, 1, 0), (3, 0, 0), (6, 1, 0), (7, 1, 0)]
    trace = Trace(16, [TraceRequest(0, tokens, 3, array("I"), session, delay_s) for tokens, session, delay_s in turns])
    result = await play(server, trace, token_ids=True)
    first, second, third, _ = sorted(result.served, key=lambda each: each.prompt_tokens)
    assert first.end_s + 0.015 < second.arrival_s < second.end_s <= third.arrival_s
    assert (len(server.received), result.failures) == (5, {"http_500": 1, "session_abandoned": 2})
    document = result.document()
    assert document["session_mean_s"] == third.end_s - first.arrival_s
    assert (document["sessions_failed"], first.output_tokens) == (1, 3)
