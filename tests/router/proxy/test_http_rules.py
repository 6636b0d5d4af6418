"""What RFC 9110 and RFC 9112 ask of a proxy, toward clients and toward workers that break them."""

import asyncio
from email.utils import parsedate_to_datetime

import pytest
from aiohttp import web

from tests.support.stand_in import warm
from tests.support.traffic import words

BODY = b'{"prompt": "hello"}'
REST = b"Content-Length: %d\r\n\r\n%b" % (len(BODY), BODY)
CHUNKS = b"%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY)
ANSWER = b'{"choices": [{"text": "a"}]}'
JSON = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n"


async def exchange(router, sent):
    """All that comes back, until the router closes the connection."""
    async with router.raw(sent) as (reader, _), asyncio.timeout(15):
        return await reader.read()


def sending(data):
    async def answer(request):
        request.transport.write(data)
        await asyncio.Future()

    return answer


async def test_a_head_that_breaks_the_rules_reaches_no_worker(fleet):
    router, worker = await fleet()
    start = b"POST /v1/completions HTTP/1.1\r\n"
    statuses = {
        start + REST: b"400",
        start + b"Host: a\r\nHost: b\r\n" + REST: b"400",
        start + b"Host: a/b c\r\n" + REST: b"400",
        start + b"Host: a\r\nTransfer-Encoding: gzip, chunked\r\n\r\n" + CHUNKS: b"501",
        start + b"Host: a\r\nTransfer-Encoding: gzip\r\nTransfer-Encoding: chunked\r\n\r\n" + CHUNKS: b"501",
        start.replace(b"1.1", b"1.0") + b"Transfer-Encoding: chunked\r\n\r\n" + CHUNKS: b"400",
        start.replace(b"1.1", b"2.0") + b"Host: a\r\n" + REST: b"505",
    }
    assert {sent: (await exchange(router, sent)).split()[1] for sent in statuses} == statuses
    assert worker.received == []


async def test_an_absolute_target_is_served_by_the_fleet_whatever_its_host(fleet):
    router, worker = await fleet()
    rest = b" HTTP/1.1\r\nHost: example.test\r\nConnection: close\r\n" + REST
    assert (await exchange(router, b"POST HTTP://example.test:81/v1/completions?a=b" + rest)).split()[1] == b"200"
    assert (await exchange(router, b"POST http://example.test/sleep?/v1/completions" + rest)).split()[1] == b"404"
    assert [(seen.raw_path, seen.host) for seen, _ in worker.received] == [("/v1/completions?a=b", worker.id)]


async def test_an_http_1_0_client_needs_no_host_and_gets_no_interim_reply(fleet):
    router, worker = await fleet()
    for offer in (b"", b"Connection: upgrade\r\nUpgrade: h2c\r\n"):
        sent = b"POST /v1/completions HTTP/1.0\r\nExpect: 100-continue\r\nVia: 1.1 edge\r\n" + offer + REST
        assert (await exchange(router, sent)).startswith(b"HTTP/1.1 200 ")
        assert worker.received[-1][0].headers.getall("Via") == ["1.1 edge", "1.0 warmroute"]


async def test_every_reply_has_one_date_and_a_workers_own_is_kept(fleet):
    router, worker = await fleet()
    worker.answer = sending(JSON + b"Connection: close\r\nContent-Length: %d\r\n\r\n%b" % (len(ANSWER), ANSWER))
    replies = [await router.session.get(router.url + path) for path in ("/health", "/missing")]
    for reply in (*replies, await router.post(BODY)):
        [date] = reply.headers.getall("Date")
        assert parsedate_to_datetime(date).year > 2020
    date = "Sun, 06 Nov 1994 08:49:37 GMT"

    async def dated(_):
        return web.Response(body=ANSWER, content_type="application/json", headers={"Date": date})

    worker.answer = dated
    assert (await router.post(BODY)).headers.getall("Date") == [date]


@pytest.mark.parametrize(
    ("given", "lengths"),
    [(b"Content-Length: 1234", [b"1234"]), (b"Content-Type: text/event-stream\r\nTransfer-Encoding: chunked", [])],
)
async def test_a_head_request_gets_the_workers_length_and_no_body(fleet, given, lengths):
    router, worker = await fleet()
    worker.answer = sending(b"HTTP/1.1 200 OK\r\n%b\r\n\r\n" % given)
    reply = await exchange(router, b"HEAD /v1/videos/a/content HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n")
    head, _, body = reply.partition(b"\r\n\r\n")
    found = [line.split()[1] for line in head.lower().split(b"\r\n") if line.startswith(b"content-length")]
    assert (head.split()[1], found, body) == (b"200", lengths, b"")


@pytest.mark.parametrize(
    "sent",
    [
        JSON + b"Content-Length: %d\r\n\r\n%b" % (len(ANSWER) - 1, ANSWER),
        JSON + b"Connection: close\r\nContent-Length: %d\r\n\r\n%b" % (len(ANSWER) - 1, ANSWER),
        JSON + b"Content-Length: 0\r\n\r\n" + ANSWER,
        b"HTTP/1.1 200 OK\r\nContent-Type: audio/wav\r\nContent-Length: 3\r\n\r\nabcH",
        JSON + b"Transfer-Encoding: gzip, chunked\r\n\r\n" + CHUNKS,
        JSON + b"Transfer-Encoding: chunked\r\n\r\n0\r\nX: " + b"y" * 500_000,
        b"HTTP/1.1 101 Switching Protocols\r\n\r\n",
    ],
    ids=["short", "short and closing", "zero", "audio", "gzip", "endless trailer", "switch"],
)
async def test_a_badly_framed_reply_is_sought_elsewhere_or_becomes_a_502(fleet, sent):
    router, *workers = await fleet(2)
    body = {"prompt": words(1, 100)}
    holder, other = await warm(router, body, *workers)
    holder.answer = sending(sent)
    async with asyncio.timeout(15):
        assert (await router.post(body)).headers["x-warmroute-worker"] == other.id
        other.answer = holder.answer
        assert ((await router.post(body)).status, await router.in_flight()) == (502, 0)


@pytest.mark.parametrize(
    ("sent", "status", "body"),
    [
        (b"HTTP/1.1 204 No Content\r\nContent-Length: 2\r\n\r\n{}", 204, b""),
        (b"HTTP/1.1 204 No Content\r\nTransfer-Encoding: chunked\r\n\r\n" + CHUNKS, 204, b""),
        (b"HTTP/1.1 304 Not Modified\r\nContent-Length: 2\r\n\r\n{}", 304, b""),
        (JSON + b"Transfer-Encoding: chunked\r\n\r\n" + CHUNKS + b"H", 200, BODY),
    ],
    ids=["204", "204 in chunks", "304", "after the last chunk"],
)
async def test_bytes_after_a_whole_reply_are_dropped_with_their_connection(fleet, sent, status, body):
    router, worker = await fleet()
    worker.answer = sending(sent)
    for _ in range(2):
        async with asyncio.timeout(15), router.session.get(f"{router.url}/v1/videos/a") as reply:
            assert (reply.status, await reply.read()) == (status, body)
    assert await router.in_flight() == 0
