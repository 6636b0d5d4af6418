"""A reply is judged by what it says. Clients are the makers' SDKs wherever what they see is the point."""

import asyncio
import errno
import json
import re

import anthropic
import openai
import pytest
from aiohttp import web

from router.config.access import Access, TenantSpec
from router.config.limits import Limits
from router.proxy import relay
from router.scheduling.placer import Placer
from tests.support import sdk_clients
from tests.support.sdk_clients import SDK_ERRORS
from tests.support.speaking import (
    CHAT,
    COMPLETIONS,
    ENGINE_ERROR,
    ERRORS,
    MESSAGES,
    PATHS,
    RESPONSE,
    RESPONSES,
    SCRIPTS,
    SOUND,
    TEXT,
    body_for,
    choice,
    saying,
    typed,
)
from tests.support.stand_in import StandIn, failing, live_router, open_stream, sse, until
from tests.support.traffic import words
from worker.protocol.reply_scanner import StreamScanner


async def said(router, path, stream=True, key="none"):
    return await sdk_clients.said(router.url, path, body_for(path, stream=stream), key)


async def breakers(router, *workers):
    shown = {each["id"]: each["breaker"] for each in (await router.admin("/workers"))["workers"]}
    return [shown[worker.id] for worker in workers]


async def metric(router, name):
    return float(re.search(rf"^warmroute_{name} (.*)", await router.admin("/metrics"), re.M)[1])


def raw(data):
    async def answer(request):
        request.transport.write(data)
        request.transport.close()
        return web.Response()

    return answer


BEFORE_OUTPUT = {
    "an error event": ERRORS,
    "an error event that blames the request": saying(
        sse({"error": ENGINE_ERROR | {"code": 400}}), whole={"error": "x"}
    ),
    "nothing": raw(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nContent-Length: 0\r\n\r\n"),
    "an end marker alone": saying(sse(b"[DONE]"), whole={"object": "error", "message": "x"}),
    "a preamble alone": saying("preamble", whole=RESPONSE | {"status": "failed"}),
    "a preamble and half an event": saying("preamble", b'data: {"cho', "cut", whole={"error": ENGINE_ERROR}),
    "a cut body of no length": raw(b'HTTP/1.0 200 OK\r\nContent-Type: application/json\r\n\r\n{"choices": [{}'),
    "a login page": raw(b"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\nContent-Length: 6\r\n\r\n<html>"),
    **{status: failing(status) for status in (401, 403, 404, 500, 507)},
}


@pytest.mark.parametrize("fault", BEFORE_OUTPUT)
async def test_a_fault_before_the_output_is_retried_unseen_and_opens_the_breaker(fleet, fault):
    router, bad, good = await fleet(2, policy="round_robin")
    bad.answer, good.answer = BEFORE_OUTPUT[fault], SOUND
    for path in PATHS:
        script = SCRIPTS[path]
        assert (await router.post(body_for(path, stream=True), path)).data == b"".join(script[:3])
        assert json.loads((await router.post(body_for(path), path)).data) == script.whole
    assert await breakers(router, bad, good) == ["open", "closed"]
    assert await router.in_flight() == 0


AFTER_OUTPUT = {
    "an error event": ("error",),
    "an error in an older form": (sse({"object": "error", "message": "x"}, b"[DONE]"),),
    "a finish reason of error": (choice(finish_reason="error") + sse(b"[DONE]"),),
    "no proper end": (),
    "death inside an event": (b'data: {"choices": [{"del', "cut"),
}


@pytest.mark.parametrize("fault", AFTER_OUTPUT)
async def test_a_stream_that_breaks_later_raises_in_each_sdk(fleet, fault):
    router, worker = await fleet()
    worker.answer = SOUND
    assert [await said(router, path) for path in PATHS] == [TEXT] * 4
    worker.answer = saying("preamble", "first", *AFTER_OUTPUT[fault])
    for path in PATHS:
        with pytest.raises(SDK_ERRORS) as caught:
            await said(router, path)
        assert not isinstance(caught.value, openai.APIConnectionError | anthropic.APIConnectionError)
    assert (await router.admin("/stats"))["requests"]["broken"] == 4
    assert await breakers(router, worker) == ["open"]


@pytest.mark.parametrize("stream", [True, False])
async def test_an_error_that_every_worker_gives_is_passed_on_and_blames_nobody(fleet, stream):
    router, *workers = await fleet(3)
    for worker in workers:
        worker.answer = ERRORS
    for path in PATHS:
        with pytest.raises(SDK_ERRORS, match="out of memory"):
            await said(router, path, stream)
    assert await breakers(router, *workers) == ["closed"] * 3


@pytest.mark.parametrize("status", [400, 401, 404, 413, 422, 501])
async def test_a_status_that_every_worker_gives_is_passed_on_and_blames_nobody(fleet, status):
    router, *workers = await fleet(2)
    for worker in workers:
        worker.answer = failing(status)
    assert {(await router.post(body_for(COMPLETIONS))).status for _ in range(10)} == {status}
    assert await breakers(router, *workers) == ["closed"] * 2
    assert await metric(router, "denied_retries_total") == 0


async def test_sglangs_failed_response_keeps_its_words_and_raises(fleet):
    router, worker = await fleet()
    failed = RESPONSE | {"status": "failed", "error": {"code": "invalid_prompt", "message": "too long"}}
    worker.answer = saying("preamble", typed("response.failed", sequence_number=2, response=failed))
    with pytest.raises(openai.APIError, match="too long") as caught:
        await said(router, RESPONSES)
    assert caught.value.code == "invalid_prompt"


async def test_a_broken_responses_stream_ends_as_that_api_does(fleet):
    router, worker = await fleet()
    worker.answer = saying("preamble", "first", "cut")
    name, data = (await router.post(body_for(RESPONSES, stream=True), RESPONSES)).data.split(b"\n")[-4:-2]
    last = json.loads(data.removeprefix(b"data: "))
    assert (name, last["type"], last["sequence_number"]) == (b"event: response.failed", "response.failed", 4)
    assert (last["response"]["id"], last["response"]["status"]) == ("resp_1", "failed")
    assert last["response"]["error"]["message"] == last["error"]["message"]


@pytest.mark.parametrize("ending", [sse(b"[DONE]"), b"data: [DONE]", b""])
async def test_an_empty_answer_is_an_answer_with_or_without_an_end_marker(fleet, ending):
    router, worker = await fleet()
    stop = choice(delta={}, finish_reason="stop")
    worker.answer = saying("preamble", stop + ending)
    assert (await router.post(body_for(CHAT, stream=True), CHAT)).data == SCRIPTS[CHAT].preamble + stop + ending
    two_choices = (await router.post(body_for(CHAT, stream=True, n=2), CHAT)).data
    assert (b"worker_failed" in two_choices) == (not ending)


@pytest.mark.parametrize("status", [429, 503])
async def test_a_busy_worker_rests_and_only_a_full_fleet_refuses(fleet, status):
    router, busy, *others = await fleet(4)
    busy.answer = failing(status)
    replies = [await router.post({"prompt": words(seed, 30)}) for seed in range(100)]
    assert {reply.status for reply in replies} == {200}
    assert len(busy.received) < 15
    for worker in others:
        worker.answer = failing(status)
    assert (await router.post({"prompt": "x"})).status == status
    assert await breakers(router, busy, *others) == ["closed"] * 4


@pytest.mark.parametrize("retry_after", ["30", "Wed, 21 Oct 2099 07:28:00 GMT"])
async def test_a_busy_worker_rests_for_as_long_as_it_asks(fleet, retry_after):
    router, busy, _ = await fleet(2, policy="round_robin")

    async def later(_):
        return web.json_response({}, status=429, headers={"Retry-After": retry_after})

    busy.answer = later
    assert {(await router.post({"prompt": "x"})).status for _ in range(6)} == {200}
    [problems] = [each["problems"] for each in (await router.admin("/workers"))["workers"] if each["id"] == busy.id]
    assert (len(busy.received), problems) == (1, ["it says that it is busy: HTTP 429"])


@pytest.mark.parametrize("path", [RESPONSES, CHAT])
async def test_a_preamble_and_comments_are_no_first_token(fleet, path):
    """The stall limit would cut this stream long before the limit on the first token does."""
    router, worker = await fleet(limits=Limits(stall_timeout_s=0.01, first_token_timeout_s=60))
    computed = asyncio.Event()
    worker.answer = saying("preamble", b": keep-alive\n\n", computed, b"".join(SCRIPTS[path][1:3]))
    call = asyncio.create_task(router.post(body_for(path, stream=True), path, headers={"x-request-id": "slow"}))
    await until(lambda: worker.open_requests)
    clock = router.proxy._transport
    sent_s = clock.now_s
    await until(lambda: clock.now_s > sent_s + 0.5)
    assert router.app.dispatcher.core.log.recent["slow"].first_byte_s is None
    [view] = router.app.dispatcher.core.placer.workers
    assert view.unanswered_streams()
    computed.set()
    assert (await call).data.endswith(SCRIPTS[path].rest)


@pytest.mark.parametrize("keep_alive", [b": keep-alive\n\n", b'event: ping\ndata: {"type": "ping"}\n\n'])
@pytest.mark.parametrize("has_output", [False, True])
async def test_keep_alives_put_off_no_timeout(fleet, keep_alive, has_output):
    router, worker = await fleet(limits=Limits(stall_timeout_s=0.1, first_token_timeout_s=0.1))

    async def idle(request):
        response = await open_stream(request)
        await response.write(b"".join(SCRIPTS[MESSAGES][: 1 + has_output]))
        while True:
            await response.write(keep_alive)
            await asyncio.sleep(0.02)

    worker.answer = idle
    reply = await router.post(body_for(MESSAGES, stream=True), MESSAGES)
    assert (reply.status, b'"type":"error"' in reply.data) == (200 if has_output else 504, True)


@pytest.mark.parametrize(("limit", "value"), [("HOLD_S", 0.01), ("HOLD_BYTES", 10)])
async def test_a_preamble_is_held_only_so_long(fleet, monkeypatch, limit, value):
    monkeypatch.setattr(relay, limit, value)
    router, worker = await fleet()
    worker.answer = saying("preamble", "hang")
    async with router.session.post(router.url + RESPONSES, json=body_for(RESPONSES, stream=True)) as reply:
        assert await reply.content.readline() == b"event: response.created\n"


async def test_vllms_bare_role_ends_the_prefill_and_a_tool_call_teaches_no_rate(enter, renderer):
    worker = await enter(StandIn(owner="vllm"))
    router = await enter(live_router([worker], renderer))
    [view] = router.app.dispatcher.core.placer.workers
    parsed = asyncio.Event()
    tool_call = choice(delta={"tool_calls": [{"index": 0}]}, finish_reason="tool_calls") + sse(b"[DONE]")
    worker.answer = saying("preamble", parsed, tool_call)
    call = asyncio.create_task(router.post(body_for(CHAT, words(1, 100), stream=True), CHAT))
    await until(lambda: worker.open_requests and not view.unanswered_streams())
    parsed.set()
    await call
    assert view.sampled_s < 0
    worker.answer = SOUND
    await router.post(body_for(CHAT, words(2, 100), stream=True), CHAT)
    await until(lambda: view.sampled_s > 0)


async def test_a_reply_of_many_choices_changes_nothing_for_others(fleet):
    router, worker = await fleet()
    for choices in (1, 128):
        worker.answer = saying(whole={"choices": [], "usage": {"prompt_tokens": 2, "completion_tokens": 50 * choices}})
        await router.post({"prompt": "x", "n": choices})
    assert router.app.dispatcher.core.placer._mean_output_tokens == 50


@pytest.mark.parametrize(("part", "method"), [(Placer, "decide"), (Placer, "first_token"), (StreamScanner, "feed")])
async def test_an_exception_in_the_router_is_a_counted_500_that_blames_no_worker(fleet, monkeypatch, part, method):
    router, worker = await fleet()
    worker.answer = SOUND
    body = body_for(COMPLETIONS, stream=True)
    with monkeypatch.context() as patch:
        patch.setattr(part, method, lambda *_, **__: 1 / 0)
        replies = [await router.post(body) for _ in range(4)]
    assert {(reply.status, json.loads(reply.data)["error"]["code"]) for reply in replies} == {(500, "router_fault")}
    assert (await metric(router, "router_faults_total"), await router.in_flight()) == (4, 0)
    assert (await breakers(router, worker), (await router.post(body)).status) == (["closed"], 200)


async def test_a_lack_of_file_descriptors_blames_no_worker(fleet, monkeypatch):
    router, worker = await fleet()

    class Exhausted:
        async def create_connection(self, *_, **__):
            raise OSError(errno.EMFILE, "Too many open files")

    with monkeypatch.context() as patch:
        patch.setattr(router.proxy._transport, "loop", Exhausted())
        assert {(await router.post({"prompt": "x"})).status for _ in range(4)} == {503}
    [shown] = (await router.admin("/workers"))["workers"]
    assert (shown["state"], shown["breaker"], (await router.post({"prompt": "x"})).status) == ("ready", "closed", 200)
    assert len(worker.received) == 1


async def test_anthropics_sdk_gets_its_own_error_types_and_a_request_id(fleet):
    router, worker = await fleet(access=Access((TenantSpec("a", api_keys=("right",)),)))
    worker.answer = SOUND
    with pytest.raises(anthropic.AuthenticationError) as caught:
        await said(router, MESSAGES, key="wrong")
    assert (caught.value.body["error"]["type"], len(caught.value.request_id)) == ("authentication_error", 32)
    assert await said(router, MESSAGES, False, key="right") == TEXT
