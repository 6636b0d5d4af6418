"""Limits, back-pressure and the corners of HTTP, on bare connections."""

import asyncio
import gzip
import json
import random
from itertools import pairwise

import pytest

from router.config.limits import Limits
from router.prompts.bodies import MAX_JSON_DEPTH, MAX_MESSAGES
from tests.support.stand_in import USAGE, open_stream, sse, until

BODY = b'{"prompt": "hello"}'


def head(*lines, length=None):
    return "\r\n".join(
        ["POST /v1/completions HTTP/1.1", "Host: a", f"Content-Length: {length or len(BODY)}", *lines, "", ""]
    ).encode()


async def read_reply(reader):
    lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().split("\r\n")
    length = next((int(line.partition(":")[2]) for line in lines if line.startswith("content-length")), 0)
    return int(lines[0].split()[1]), (await reader.readexactly(length)).decode()


def nested(depth):
    return b'{"prompt": "a", "x": ' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


def chat(messages):
    return json.dumps({"messages": [{"role": "user", "content": "a"}] * messages}).encode()


@pytest.mark.parametrize(("make", "limit"), [(nested, MAX_JSON_DEPTH), (chat, MAX_MESSAGES)])
async def test_a_body_passes_at_a_limit_and_is_told_of_it_beyond(fleet, make, limit):
    router, worker = await fleet()
    passed, *refused = [await router.post(make(size), "/v1/chat/completions") for size in (limit, limit + 1, 50_000)]
    assert (passed.status, len(worker.received)) == (200, 1)
    assert [(reply.status, str(limit).encode() in reply.data) for reply in refused] == [(400, True)] * 2


@pytest.mark.parametrize(("item", "count", "limit"), [(b"[[]],", 4_000_000, 262_144), (b"1,", 30_000_000, 2_097_152)])
async def test_a_small_gzip_of_millions_of_values_is_refused_unparsed(fleet, monkeypatch, item, count, limit):
    router, worker = await fleet()
    for module in ("router.prompts.preprocessor", "router.admin.routes"):
        monkeypatch.setattr(f"{module}.parse_object", None)
    body = gzip.compress(b'{"prompt":[' + item * count + b"1]}", compresslevel=1)
    headers = {"Content-Encoding": "gzip", "Content-Type": "application/json"}
    for url in (f"{router.url}/v1/completions", f"{router.url}/v1/embeddings", f"{router.admin_url}/explain"):
        async with router.session.post(url, data=body, headers=headers) as reply:
            assert (reply.status, f"limit of {limit}" in await reply.text()) == (413, True)
    assert not worker.received


async def test_the_body_limit_holds_after_decompression(fleet):
    router, worker = await fleet(limits=Limits(max_body_bytes=10_000))
    reply = await router.post(gzip.compress(BODY + b" " * 10_000), headers={"Content-Encoding": "gzip"})
    assert (reply.status, b"10000 bytes" in reply.data, worker.received) == (413, True, [])


@pytest.mark.parametrize(
    ("sent", "status", "words"),
    [
        (head("X: " + "y" * 70_000) + BODY, 431, "65536"),
        (b"POST /v1/completions HTTP/1.1\r\nX: " + b"y" * 1_000_000, 431, "65536"),
        (b"GET /v1/" + b"y" * 70_000 + b" HTTP/1.1\r\n\r\n", 431, "65536"),
        (head(length=1 << 40), 413, "67108864"),
        (head("Transfer-Encoding: chunked") + b"0\r\n\r\n", 400, "not valid HTTP"),
        (head("Content-Length: 3") + BODY, 400, "not valid HTTP"),
        (b"\x16\x03\x01\x02\x00", 400, "not valid HTTP"),
        (b"CONNECT example.test:443 HTTP/1.1\r\n\r\n", 404, "Not Found"),
        (b"GET /health HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n", 400, "takes no body"),
        (b"POST /v1/x%2f..%2f..%2freset_prefix_cache HTTP/1.1\r\nHost: a\r\n\r\n", 404, "Not Found"),
        (b"POST /v1//load_lora_adapter HTTP/1.1\r\nHost: a\r\n\r\n", 404, "Not Found"),
        (b"POST /v1/Unload_Lora_Adapter/ HTTP/1.1\r\nHost: a\r\n\r\n", 404, "Not Found"),
        (b"POST /v1/.\\..\\sleep HTTP/1.1\r\nHost: a\r\n\r\n", 404, "Not Found"),
    ],
    ids=lambda value: repr(value)[:40],
)
async def test_a_bad_head_is_refused_by_name(fleet, sent, status, words):
    router, worker = await fleet()
    async with router.raw(sent) as (reader, _):
        answer = await read_reply(reader)
        assert (answer[0], words in answer[1], await reader.read(), worker.received) == (status, True, b"", [])


@pytest.mark.parametrize("sent", [head()[:30], head() + BODY[:5]], ids=["head", "body"])
async def test_a_slow_uploader_times_out(fleet, sent):
    router, _ = await fleet(limits=Limits(client_timeout_s=0.2))
    async with router.raw(sent) as (reader, _):
        assert (await read_reply(reader))[0] == 408
    assert router.proxy.server.memory.held_bytes == 0


async def test_bodies_in_memory_are_bounded_together(fleet):
    router, _ = await fleet(limits=Limits(max_body_bytes=1000, max_held_bytes=1000))
    async with router.raw(head(length=1000) + b" " * 990):
        await until(lambda: router.proxy.server.memory.held_bytes)
        reply = await router.post(BODY)
        assert (reply.status, reply.headers["Retry-After"], b"1000 bytes" in reply.data) == (503, "1", True)
    await until(lambda: not router.proxy.server.memory.held_bytes)
    assert (await router.post(BODY)).status == 200


async def test_concurrent_requests_are_bounded_and_probes_still_answer(fleet):
    router, worker = await fleet(limits=Limits(max_requests=1))
    worker.answer = lambda _: asyncio.Future()
    async with router.raw(head() + BODY):
        await until(lambda: worker.open_requests)
        reply = await router.post(BODY)
        assert (reply.status, b"limit of 1 concurrent" in reply.data) == (503, True)
        assert (await router.session.get(f"{router.url}/readiness")).status == 200


@pytest.mark.parametrize("returns", [True, False])
async def test_a_slow_reader_holds_the_worker_back_and_times_out(fleet, returns):
    router, worker = await fleet(limits=Limits(client_timeout_s=60 if returns else 0.3))
    event, events, written = sse(b"x" * 100_000), 600, []

    async def flood(request):
        response = await open_stream(request)
        for _ in range(events):
            written.append(await response.write(event))
        await response.write(sse(b"[DONE]"))
        return response

    worker.answer = flood
    async with router.session.post(f"{router.url}/v1/completions", data=BODY) as reply:
        [connection] = router.proxy.server.connections
        await until(lambda: connection.deadline_s < float("inf"))
        assert connection.transport.get_write_buffer_size() < 1 << 20
        if returns:
            assert await reply.read() == event * events + sse(b"[DONE]")
        await until(lambda: not worker.open_requests)
    assert (len(written) == events, await router.in_flight()) == (returns, 0)


async def test_a_stream_cut_anywhere_arrives_unchanged(fleet):
    router, worker = await fleet()
    stream = b": hello\r\n\r\n" + sse(b"{broken", b"y" * 100_000, {"choices": [], "usage": USAGE}, b"[DONE]")
    cuts = [*range(40), *range(len(stream) - 160, len(stream) + 1)]

    async def respond(request):
        response = await open_stream(request)
        for start, end in pairwise(cuts):
            await response.write(stream[start:end])
            await asyncio.sleep(0)
        return response

    worker.answer = respond
    assert (await router.post(BODY, headers={"Accept-Encoding": "gzip"})).data == stream
    assert (await router.admin("/stats"))["prompt_tokens"] == USAGE["prompt_tokens"]


async def test_a_request_may_come_in_any_pieces(fleet):
    router, worker = await fleet()
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in BODY) + b"0\r\nx-trailer: 1\r\n\r\n"
    sent, rng = (
        b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n" + chunks,
        random.Random(0),
    )
    async with router.raw() as (reader, writer):
        for _ in range(5):
            rest = sent
            while rest:
                writer.write(rest[: (size := rng.randint(1, 9))])
                rest = rest[size:]
                await asyncio.sleep(0)
            assert (await read_reply(reader))[0] == 200
    assert [(body, "x-trailer" in request.headers) for request, body in worker.received] == [(BODY, False)] * 5


async def test_expect_and_an_offer_of_http_2_are_understood(fleet):
    router, worker = await fleet()
    async with router.raw(head("Expect: 100-continue")) as (reader, writer):
        assert (await read_reply(reader))[0] == 100
        writer.write(BODY)
        assert (await read_reply(reader))[0] == 200
        writer.write(head("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAEAAEAA") + BODY)
        assert (await read_reply(reader))[0] == 200
    assert [(body, "HTTP2-Settings" in request.headers) for request, body in worker.received] == [(BODY, False)] * 2


async def test_a_pipelined_request_is_left_for_another_connection(fleet):
    router, worker = await fleet()
    async with router.raw(2 * (head() + BODY)) as (reader, _):
        assert ((await read_reply(reader))[0], await reader.read(), len(worker.received)) == (200, b"", 1)


async def test_an_http_1_0_client_gets_a_stream_without_chunks(fleet):
    router, worker = await fleet()

    async def respond(request):
        response = await open_stream(request)
        await response.write(sse({"n": 1}, b"[DONE]"))
        return response

    worker.answer = respond
    async with router.raw(head().replace(b"1.1", b"1.0") + BODY) as (reader, _):
        assert (await reader.read()).partition(b"\r\n\r\n")[2] == sse({"n": 1}, b"[DONE]")


async def test_head_has_no_body(fleet):
    router, _ = await fleet()
    for path in ("/health", "/v1/files/a", "/v1/models"):
        async with router.session.head(router.url + path) as reply:
            assert (reply.status, await reply.read()) == (200, b"")
