"""Workers that fail, hang or drop connections, through real sockets."""

import asyncio
import json
import re

import aiohttp
import pytest
from aiohttp import web

from router.config.limits import Limits
from router.fleet import health
from router.scheduling import breakers, retries
from tests.support.stand_in import StandIn, failing, live_router, open_stream, sse, until, warm
from tests.support.traffic import words

BODY = {"model": "m", "prompt": words(1, 100)}
STREAM = BODY | {"stream": True}


async def hang(_):
    await asyncio.Future()


async def shown(router, worker):
    return next(each for each in (await router.admin("/workers"))["workers"] if each["id"] == worker.id)


async def test_client_errors_cost_no_health(fleet):
    router, *workers = await fleet(2)
    holder, other = await warm(router, BODY, *workers)
    good, holder.answer = holder.answer, failing(400)
    assert {(await router.post(BODY)).status for _ in range(50)} == {400}
    holder.answer = good
    assert (await router.post(BODY)).headers["x-warmroute-worker"] == holder.id
    assert (len(holder.received), len(other.received)) == (51, 0)


async def test_a_failing_worker_is_set_aside_despite_its_match_and_probed_later(fleet, monkeypatch):
    monkeypatch.setattr(breakers, "FIRST_COOLDOWN_S", 1.0)
    router, *workers = await fleet(2)
    bodies = [{"prompt": words(seed, 100)} for seed in range(16)]
    homes = [(await router.post(body)).headers["x-warmroute-worker"] for body in bodies]
    bad = max(workers, key=lambda worker: homes.count(worker.id))
    own = [body for body, home in zip(bodies, homes, strict=True) if home == bad.id]
    good, bad.answer, bad.received = bad.answer, failing(500), []
    assert {(await router.post(body)).status for body in own[:6]} == {200}
    assert len(bad.received) == 3
    seen = await shown(router, bad)
    assert (seen["breaker"], seen["problems"]) == ("open", ["its breaker is open: HTTP 500"])
    assert (await router.admin("/health"))["status"] == "degraded"
    bad.answer = good

    async def probed():
        return (await router.admin("/explain", own[7]))["chosen"] == bad.id

    await until(probed)
    await router.post(own[7])
    assert (await shown(router, bad))["breaker"] == "closed"


async def test_a_request_that_fails_everywhere_sets_nobody_aside(fleet):
    router, *workers = await fleet(3)
    for worker in workers:
        worker.answer = failing(500)
    assert {(await router.post(BODY)).status for _ in range(10)} == {500}
    assert [(await shown(router, worker))["breaker"] for worker in workers] == ["closed"] * 3


async def test_retries_cannot_multiply_an_outage(fleet, monkeypatch):
    monkeypatch.setattr(retries, "SAVED", 10.0)
    monkeypatch.setattr(retries, "PER_S", 0.0)
    router, *workers = await fleet(3)
    for worker in workers:
        worker.answer = failing(502)
    assert {(await router.post(BODY)).status for _ in range(100)} == {502}
    assert 120 < sum(len(worker.received) for worker in workers) <= 130
    assert float(re.search(r"^warmroute_denied_retries_total (.*)", await router.admin("/metrics"), re.M)[1]) > 80


async def test_a_slow_worker_is_left_alone(fleet):
    router, *workers = await fleet(2, limits=Limits(first_token_timeout_s=0.01, stall_timeout_s=0.01))
    holder, other = await warm(router, BODY, *workers)

    async def slowly(_):
        await asyncio.sleep(0.8)
        return web.json_response({})

    holder.answer = slowly
    assert ((await router.post(BODY)).headers["x-warmroute-worker"], other.received) == (holder.id, [])


@pytest.mark.parametrize(("body", "limit"), [(STREAM, "first_token_timeout_s"), (BODY, "reply_timeout_s")])
async def test_a_worker_that_never_answers_times_out(fleet, body, limit):
    router, *workers = await fleet(2, limits=Limits(**{limit: 0.4}))
    holder, other = await warm(router, BODY, *workers)
    holder.answer = hang
    assert (await router.post(body)).headers["x-warmroute-worker"] == other.id
    other.answer = hang
    reply = await router.post(body)
    assert (reply.status, json.loads(reply.data)["error"]["code"]) == (504, "worker_timeout")
    await until(lambda: not holder.open_requests and not other.open_requests)


async def test_a_stalled_stream_ends_in_an_error(fleet):
    router, worker = await fleet(limits=Limits(stall_timeout_s=0.2))

    async def stall(request):
        await (await open_stream(request)).write(sse({"n": 1}) + b'data: {"half')
        await asyncio.Future()

    worker.answer = stall
    first, last, end = (await router.post(STREAM)).data.split(b"\n\n")
    assert (first, json.loads(last[6:])["error"]["code"], end) == (b'data: {"n": 1}', "worker_failed", b"")


async def test_a_broken_download_loses_its_connection(fleet):
    router, worker = await fleet()

    async def break_off(request):
        response = web.StreamResponse(headers={"Content-Type": "audio/wav"})
        await response.prepare(request)
        await response.write(b"RIFF")
        request.transport.close()
        return response

    worker.answer = break_off
    with pytest.raises(aiohttp.ClientPayloadError):
        await router.post(b"", "/v1/audio/speech")


async def test_clients_that_give_up_on_a_hanging_worker_set_it_aside(fleet, monkeypatch):
    monkeypatch.setattr(breakers, "HANG_S", -1.0)
    router, worker = await fleet()
    worker.answer = hang
    calls = [asyncio.create_task(router.post(STREAM)) for _ in range(3)]
    await until(lambda: worker.open_requests == 3)
    for call in calls:
        call.cancel()
    await until(lambda: not worker.open_requests)
    assert (await shown(router, worker))["problems"] == ["its breaker is open: clients give up before it answers"]


async def test_requests_leave_a_worker_that_has_frozen(enter, renderer, monkeypatch):
    monkeypatch.setattr(health, "TIMEOUT_S", 0.3)
    workers, frozen = [StandIn(), StandIn()], set()
    for worker in workers:

        async def check(request, worker=worker):
            return await hang(request) if worker in frozen else web.json_response({})

        worker.app.add_routes([web.get("/health", check)])
        await enter(worker)
    router = await enter(live_router(workers, renderer))
    holder, other = await warm(router, BODY, *workers)
    holder.answer = hang
    frozen.add(holder)
    assert ((await router.post(BODY)).headers["x-warmroute-worker"], len(holder.received)) == (other.id, 1)


async def test_a_reused_connection_that_the_worker_closes_is_invisible(fleet):
    router, worker = await fleet()
    used = set()

    async def once_for_each_connection(request):
        if request.transport in used:
            request.transport.close()
        used.add(request.transport)
        return web.json_response({})

    worker.answer = once_for_each_connection
    assert {(await router.post(BODY)).status for _ in range(10)} == {200}
    assert len(worker.received) == 19 and "warmroute_failed_attempts_total 0.0" in await router.admin("/metrics")


@pytest.mark.parametrize(
    ("sent", "ends_well"),
    [
        (
            b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n"
            + sse({"n": 1}, b"[DONE]"),
            True,
        ),
        (b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n" + sse({"n": 1}), False),
        (b"SSH-2.0-OpenSSH\r\n", False),
        (b"HTTP/1.1 200 OK\r\nX: " + b"y" * 100_000, False),
    ],
    ids=["old", "old and cut", "no http", "endless header"],
)
async def test_odd_replies_end_well_or_in_an_error(fleet, sent, ends_well):
    router, worker = await fleet()

    async def respond(request):
        request.transport.write(sent)
        request.transport.close()
        return web.Response()

    worker.answer = respond
    data = (await router.post(STREAM)).data
    assert (b"[DONE]" in data, b"worker_failed" in data) == (ends_well, not ends_well)


async def test_counts_return_to_zero_after_aborts_at_every_stage(fleet):
    router, *workers = await fleet(2)

    async def respond(request):
        if (await request.json())["stream"]:
            await (await open_stream(request)).write(sse({"n": 1}))
        await asyncio.Future()

    async def abort(number):
        body = json.dumps({"prompt": words(number, 50), "stream": number % 3 == 2}).encode()
        head = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nx-request-id: %d\r\nContent-Length: %d\r\n\r\n" % (
            number,
            len(body),
        )
        async with router.raw(head + (body if number % 3 else body[:20])) as (reader, _):
            if number % 3 == 2:
                await reader.readuntil(b"data:")
            elif number % 3:
                await until(lambda: str(number) in router.app.log.recent)

    for worker in workers:
        worker.answer = respond
    await asyncio.gather(*map(abort, range(500)))
    server = router.proxy.server
    await until(lambda: not (server.connections or server.requests))
    await until(lambda: not any(worker.open_requests for worker in workers))
    assert (await router.in_flight(), server.memory.held_bytes, router.app.tenants.running) == (0, 0, {})
    assert [(view.context_tokens, view.queued_s(0)) for view in router.app.placer.workers] == [(0, 0)] * 2
    assert (await router.admin("/stats"))["requests"] == {"cancelled": 333}
