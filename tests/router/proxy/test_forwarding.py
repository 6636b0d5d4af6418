"""The request path, through real sockets."""

import asyncio
import gzip
import io
import json

import pytest
from aiohttp import web
from yarl import URL

from tests.support.stand_in import USAGE, StandIn, failing, live_router, open_stream, sse, until, warm
from tests.support.traffic import words
from worker.net.http import MAX_BODY_BYTES

BODY = {"model": "m", "prompt": words(1, 100)}


async def test_request_and_reply_pass_byte_for_byte(fleet):
    router, worker = await fleet()
    body = b'{ "z_last":1.10000, "prompt" : "h\\u00e9", "model":"m", "invented": null,\n"top_p": 1e-1 }'
    answer = b'{"z": 1.50, "usage" : null}\n'

    async def respond(_):
        return web.Response(body=answer, content_type="application/json", headers={"x-engine": "1"})

    worker.answer = respond
    headers = {
        "Authorization": "Bearer k",
        "traceparent": "00-ab",
        "x-request-id": "mine",
        "Connection": "x-hop",
        "x-hop": "1",
    }
    reply = await router.post(body, "/v1/completions?a=%2F", headers=headers)
    [(seen, seen_body)] = worker.received
    assert (seen_body, seen.raw_path, reply.data) == (body, "/v1/completions?a=%2F", answer)
    assert [seen.headers.get(name) for name in headers] == ["Bearer k", "00-ab", "mine", None, None]
    assert [reply.headers[name] for name in ("x-engine", "x-request-id", "x-warmroute-worker")] == [
        "1",
        "mine",
        worker.id,
    ]


async def test_a_compressed_body_is_matched_and_forwarded_as_it_came(fleet):
    router, worker = await fleet()
    await router.post(BODY)
    body = gzip.compress(json.dumps(BODY).encode())
    reply = await router.post(body, headers={"Content-Encoding": "gzip"})
    assert (worker.received[-1][1], reply.headers["x-warmroute-reason"]) == (body, "approximate_match")


async def test_each_event_reaches_the_client_before_the_next_is_sent(fleet):
    router, worker = await fleet()
    seen = asyncio.Event()

    async def respond(request):
        response = await open_stream(request)
        await response.write(sse({"n": 1}))
        await seen.wait()
        await response.write(sse(b"[DONE]"))
        return response

    worker.answer = respond
    async with router.session.post(f"{router.url}/v1/completions", json=BODY | {"stream": True}) as reply:
        assert await reply.content.readuntil(b"\n\n") == sse({"n": 1})
        seen.set()
        assert await reply.read() == sse(b"[DONE]")


async def die_after_headers(request):
    response = await open_stream(request)
    request.transport.close()
    return response


async def die_inside_json(request):
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    await response.prepare(request)
    await response.write(b'{"choices": [')
    request.transport.close()
    return response


@pytest.mark.parametrize("fault", [None, failing(500), failing(503), die_after_headers, die_inside_json])
async def test_a_failure_before_the_first_byte_is_retried_elsewhere(fleet, fault):
    router, *workers = await fleet(2)
    holder, other = await warm(router, BODY, *workers)
    if fault:
        holder.answer = fault
    else:
        await holder.stop()
    reply = await router.post(BODY)
    assert (reply.status, reply.headers["x-warmroute-worker"]) == (200, other.id)
    assert await router.in_flight() == 0


@pytest.mark.parametrize(("status", "attempts"), [(400, 1), (401, 3), (429, 4), (501, 1), (500, 3)])
async def test_the_workers_last_error_reaches_the_client(fleet, status, attempts):
    router, *workers = await fleet(4)
    for worker in workers:
        worker.answer = failing(status)
    reply = await router.post(BODY)
    assert (reply.status, b"from the worker" in reply.data) == (status, True)
    assert sum(len(worker.received) for worker in workers) == attempts
    assert all(candidate["cached_tokens"] == 0 for candidate in (await router.admin("/explain", BODY))["workers"])


async def test_a_broken_stream_ends_in_an_error_and_is_not_retried(fleet):
    router, *workers = await fleet(2)
    holder, other = await warm(router, BODY, *workers)
    seen = asyncio.Event()

    async def respond(request):
        response = await open_stream(request)
        await response.write(sse({"n": 1}))
        await seen.wait()
        request.transport.close()
        return response

    holder.answer = respond
    async with router.session.post(f"{router.url}/v1/completions", json=BODY | {"stream": True}) as reply:
        await reply.content.readuntil(b"\n\n")
        seen.set()
        assert json.loads((await reply.read()).removeprefix(b"data: "))["error"]["code"] == "worker_failed"
    assert not other.received


@pytest.mark.parametrize("mid_stream", [False, True])
async def test_the_work_is_cancelled_when_the_client_leaves(fleet, mid_stream):
    router, *workers = await fleet(2)

    async def respond(request):
        if mid_stream:
            await (await open_stream(request)).write(sse({"n": 1}))
        await asyncio.Future()

    for worker in workers:
        worker.answer = respond
    calls = [asyncio.create_task(router.post({"prompt": words(seed, 50)})) for seed in range(150)]
    await until(lambda: sum(worker.open_requests for worker in workers) == 150)
    for call in calls:
        call.cancel()
    await until(lambda: sum(worker.open_requests for worker in workers) == 0)
    assert await router.in_flight() == 0
    assert sum(len(worker.received) for worker in workers) == 150
    assert (await router.admin("/stats"))["requests"] == {"cancelled": 150}


@pytest.mark.parametrize(
    ("path", "body", "status", "code"),
    [
        ("/v1/completions", b'{"prompt": ', 400, "invalid_json"),
        ("/v1/chat/completions", b"[]", 400, "invalid_json"),
        ("/v1/completions", b"[" * 100_000, 400, "invalid_json"),
        ("/v1/completions", b'{"model": 1}', 400, None),
        ("/v1/completions", b'{"model": "other", "prompt": "a"}', 404, "model_not_found"),
        ("/reset_prefix_cache", b"{}", 404, None),
        ("/v1/../reset_prefix_cache", b"{}", 404, None),
        ("/v1/%2e%2e/reset_prefix_cache", b"{}", 404, None),
        ("/v1/load_lora_adapter", b"{}", 404, None),
    ],
)
async def test_the_router_answers_mistakes_itself(fleet, path, body, status, code):
    router, worker = await fleet()
    async with router.session.post(URL(router.url + path, encoded=True), data=body) as reply:
        error = (await reply.json())["error"]
    assert (reply.status, error["code"], set(error)) == (status, code, {"message", "type", "param", "code"})
    assert not worker.received


async def test_errors_on_the_messages_route_have_anthropics_shape(fleet):
    router, _ = await fleet()
    reply = await router.post({"model": "other"}, "/v1/messages")
    assert json.loads(reply.data)["type"] == "error" and json.loads(reply.data)["error"]["type"] == "not_found_error"


async def test_a_body_is_forwarded_up_to_the_limit(fleet):
    router, worker = await fleet()
    for size, status in ((MAX_BODY_BYTES, 200), (MAX_BODY_BYTES + 1, 413)):
        for chunked in (None, True):
            data = io.BytesIO(b" " * size)
            async with router.session.post(
                f"{router.url}/v1/audio/transcriptions", data=data, chunked=chunked
            ) as reply:
                assert reply.status == status
                assert status == 200 or str(MAX_BODY_BYTES) in await reply.text()
    assert len(worker.received) == 2


async def test_with_no_worker_the_router_is_alive_but_not_ready(fleet):
    router, worker = await fleet()
    await worker.stop()
    reply = await router.post(BODY)
    assert (reply.status, reply.headers["Retry-After"], json.loads(reply.data)["error"]["code"]) == (
        503,
        "1",
        "no_worker",
    )
    statuses = [(await router.session.get(f"{router.url}/{probe}")).status for probe in ("liveness", "readiness")]
    assert statuses == [200, 503]


async def test_requests_go_by_model_name(enter, renderer):
    workers = {name: await enter(StandIn(name)) for name in ("a", "b")}
    router = await enter(live_router(workers.values(), renderer))
    for name in "abba":
        for path in ("/v1/completions", "/v1/embeddings"):
            reply = await router.post(BODY | {"model": name}, path, headers={"Content-Type": "application/json"})
            assert reply.headers["x-warmroute-worker"] == workers[name].id
    assert [card["id"] for card in (await (await router.session.get(f"{router.url}/v1/models")).json())["data"]] == [
        "a",
        "b",
    ]


@pytest.mark.parametrize("tokenizer", [True, False])
@pytest.mark.parametrize(("path", "field"), [("/v1/chat/completions", "messages"), ("/v1/responses", "input")])
async def test_chats_go_home_on_workers_without_a_feed(enter, renderer, tokenizer, path, field):
    workers = [await enter(StandIn()) for _ in range(3)]
    router = await enter(live_router(workers, renderer if tokenizer else None))
    chats, homes = [[] for _ in range(6)], {}
    for turn in range(3):
        for number, messages in enumerate(chats):
            messages.append({"role": "user", "content": words((number, turn), 40)})
            headers = (await router.post({field: messages}, path)).headers
            assert homes.setdefault(number, headers["x-warmroute-worker"]) == headers["x-warmroute-worker"]
            assert turn == 0 or headers["x-warmroute-reason"] == "approximate_match"
    assert len(set(homes.values())) == 3


async def test_reply_headers_can_be_switched_off(fleet):
    router, _ = await fleet(reply_headers=False)
    assert not [name for name in (await router.post(BODY)).headers if name.lower().startswith("x-")]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_missing_count_is_unknown_and_outside_the_hit_rate(fleet, stream):
    router, worker = await fleet()
    for number, details in enumerate([{"cached_tokens": 0}, {"cached_tokens": 64}, None]):
        document = {"choices": [], "usage": USAGE | {"prompt_tokens_details": details}}
        sent = sse({"choices": [{"text": "a"}]}, document, b"[DONE]") if stream else json.dumps(document).encode()

        async def respond(_, sent=sent):
            return web.Response(body=sent, content_type="text/event-stream" if stream else "application/json")

        worker.answer = respond
        assert (await router.post({"prompt": words(number, 100), "stream": stream})).data == sent
    stats = await router.admin("/stats")
    assert (stats["prompt_tokens"], stats["cached_tokens"], stats["missed_tokens"]["unknown"]) == (300, 64, 100)
    assert stats["hit_rate"] == 64 / 200
    assert 'warmroute_missed_tokens_total{cause="unknown"} 100.0' in await router.admin("/metrics")
