"""Many clients at once, against the limits on memory, requests and file descriptors."""

import asyncio
import contextlib
import json
import socket

import pytest
from aiohttp import web
from yarl import URL

from router.config.limits import Limits
from router.proxy.http.memory import SLICE_BYTES
from router.proxy.http.socket_budget import SocketBudget
from tests.support.stand_in import USAGE, until

BODY = b'{"input": "hello"}'
HEAD = b"POST /v1/embeddings HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % len(BODY)
LARGE = json.dumps({"id": "made", "data": "x" * (12 << 20), "usage": USAGE}).encode()


@contextlib.contextmanager
def never_reading(router, count):
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            sock = stack.enter_context(socket.socket())
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            sock.connect(("127.0.0.1", URL(router.url).port))
            sock.sendall(HEAD + BODY)
        yield


def large_answers(with_length):
    async def answer(request):
        response = web.StreamResponse(headers={"Content-Type": "application/json"})
        response.content_length = len(LARGE) if with_length else None
        await response.prepare(request)
        for start in range(0, len(LARGE), 1 << 16):
            await response.write(LARGE[start : start + (1 << 16)])
        return response

    return answer


@pytest.mark.parametrize("with_length", [True, False])
async def test_clients_that_stop_reading_hold_only_a_share_of_the_memory(fleet, with_length):
    router, worker = await fleet(limits=Limits(max_held_bytes=64 << 20))
    server = router.proxy.server
    worker.answer = large_answers(with_length)
    with never_reading(router, 8):
        await until(lambda: sum(each.is_behind for each in server.connections) == 8)
        assert server.memory.held_bytes <= 17 << 20
        assert (
            sum(each.transport.get_write_buffer_size() for each in server.connections) < (16 << 20) + 16 * SLICE_BYTES
        )
        assert worker.open_requests >= 7 or not with_length
        assert (await router.post(BODY, "/v1/embeddings")).data == LARGE
    await until(lambda: not (server.memory.held_bytes or worker.open_requests))


async def test_a_large_reply_counts_until_its_client_has_it(fleet):
    router, worker = await fleet()
    memory = router.proxy.server.memory
    worker.answer = large_answers(with_length=True)
    async with router.raw(HEAD.replace(b"Host", b"Connection: close\r\nHost") + BODY) as (reader, _):
        await reader.readuntil(b"\r\n\r\n")
        assert memory.held_bytes == len(LARGE)
        assert (await reader.read() == LARGE, memory.held_bytes) == (True, 0)


async def test_a_job_is_its_makers_although_its_reply_was_too_large_to_hold(fleet):
    router, *workers = await fleet(2, limits=Limits(max_body_bytes=1 << 20, max_held_bytes=1 << 20))
    for worker in workers:
        worker.answer = large_answers(with_length=True)
    made = await router.post({"prompt": "a"}, "/v1/images/generations")
    async with router.session.get(f"{router.url}/v1/images/made/content") as found:
        assert found.headers["x-warmroute-worker"] == made.headers["x-warmroute-worker"]
        assert (made.data == LARGE, found.headers["x-warmroute-reason"]) == (True, "session")


async def test_uploads_that_overlap_are_held_to_the_limit_on_requests(fleet, enter):
    router, worker = await fleet(limits=Limits(max_requests=5))
    server = router.proxy.server
    worker.answer = lambda _: asyncio.Future()
    clients = [await enter(router.raw(HEAD + BODY[:1])) for _ in range(30)]
    await until(lambda: server.memory.held_bytes == 30)
    for _, writer in clients:
        writer.write(BODY[1:])
    answers = asyncio.as_completed([asyncio.create_task(reader.read(12)) for reader, _ in clients], timeout=15)
    assert {await next(answers) for _ in range(25)} == {b"HTTP/1.1 503"}
    await until(lambda: worker.open_requests == 5)


@pytest.mark.parametrize("descriptors", [16, 128, 1024, 65_536])
def test_clients_can_never_have_all_the_descriptors(descriptors):
    budget = SocketBudget.of(descriptors)
    assert 0 < budget.requests < budget.connections
    assert budget.connections + budget.requests <= 0.75 * descriptors
