"""A WebSocket on /v1/realtime."""

import asyncio

import aiohttp
import pytest
from aiohttp import web
from msgspec.structs import replace

from router.config.access import Access, TenantSpec
from router.config.limits import Limits
from router.config.schema import ModelSpec, PoolSpec
from router.proxy.websocket import FrameScanner
from router.reloading import proxy_settings
from tests.support.stand_in import StandIn, failing, live_router, until
from tests.support.websockets import echo

ACCESS = Access(tenants=(TenantSpec(name="a", api_keys=("key-a",), max_concurrent=1),))
KEY = {"Authorization": "Bearer key-a"}


def connect(router, path="/v1/realtime", **options):
    return router.session.ws_connect(router.url + path, max_msg_size=0, **options)


async def status_of(router, path="/v1/realtime", **options):
    with pytest.raises(aiohttp.WSServerHandshakeError) as refusal:
        await connect(router, path, **options)
    return refusal.value.status


async def outcomes(router):
    await until(lambda: not router.app.tenants.running)
    return {name: count for name, count in (await router.admin("/stats"))["requests"].items() if count}


async def test_frames_pass_both_ways_and_each_socket_is_load_until_it_closes(fleet):
    router, *workers = await fleet(2, limits=Limits(stall_timeout_s=0.01))
    for worker in workers:
        worker.answer = echo
    async with connect(router, protocols=["realtime"], compress=15) as first, connect(router) as second:
        assert (await first.receive_str(), await second.receive_str(), first.protocol) == ("hello", "hello", "realtime")
        assert ([worker.open_requests for worker in workers], await router.in_flight()) == ([1, 1], 2)
        swept_s = router.proxy.server.now_s
        await until(lambda: router.proxy.server.now_s > swept_s + 0.5)
        audio = bytes(range(256)) * 12_000
        for socket in (first, second):
            await socket.send_bytes(audio)
            assert await socket.receive_bytes() == audio
    assert (await outcomes(router), await router.in_flight()) == ({"served": 2}, 0)


async def test_it_goes_to_the_model_in_its_url(enter, renderer):
    workers = [await enter(StandIn(name)) for name in ("one", "two")]
    models = tuple(ModelSpec(name=each.model, pools=(PoolSpec(urls=(each.url,)),)) for each in workers)
    router = await enter(live_router([], renderer, models=models))
    workers[1].answer = echo
    async with connect(router, "/v1/realtime?model=two&intent=transcription") as socket:
        assert await socket.receive_str() == "hello"
    assert (workers[0].received, workers[1].received[0][0].query["intent"]) == ([], "transcription")
    assert [await status_of(router, f"/v1/realtime{query}") for query in ("", "?model=three")] == [400, 404]


async def test_a_handshake_is_screened_like_any_request_and_a_revoked_key_loses_its_socket(fleet):
    router, worker = await fleet(access=ACCESS, worker_api_key="workers", cors_origins=("https://app.example.test",))
    worker.answer = echo
    assert await status_of(router) == 401
    assert await status_of(router, headers=KEY, origin="https://other.example.test") == 403
    paths = ("/v1/responses", "/v1/models", "/v1/fault_tolerance/apply")
    assert [await status_of(router, path, headers=KEY) for path in paths] == [426, 426, 404]
    plain = await router.session.get(f"{router.url}/v1/realtime", headers=KEY)
    assert (plain.status, plain.headers["Upgrade"], worker.received) == (426, "websocket", [])
    async with connect(router, headers=KEY) as socket:
        assert (await socket.receive_str(), worker.received[0][0].headers["Authorization"]) == (
            "hello",
            "Bearer workers",
        )
        assert await status_of(router, headers=KEY) == 429
        settings = proxy_settings(router.app.settings)
        router.proxy.configure(settings)
        await socket.send_str("still")
        assert await socket.receive_str() == "still"
        router.proxy.configure(replace(settings, access=Access(closed=True)))
        await until(lambda: not worker.open_requests)


async def test_a_failed_handshake_goes_elsewhere(fleet):
    router, bad, good = await fleet(2)
    bad.answer = failing(500)
    good.answer = echo
    async with connect(router) as first, connect(router) as second:
        assert (await first.receive_str(), await second.receive_str()) == ("hello", "hello")
    assert bad.received


@pytest.mark.parametrize(
    ("order", "code", "outcome"), [("1000", 1000, "served"), ("1011", 1011, "broken"), ("die", 1006, "broken")]
)
async def test_the_client_and_the_log_can_tell_how_the_worker_ended_it(fleet, order, code, outcome):
    router, *workers = await fleet(2)
    for worker in workers:
        worker.answer = echo
    async with connect(router, autoclose=False) as socket:
        await socket.receive_str()
        await socket.send_str(order)
        ending = await socket.receive()
        assert (ending.data if ending.type is aiohttp.WSMsgType.CLOSE else socket.close_code) == code
    assert (await outcomes(router), sum(len(worker.received) for worker in workers)) == ({outcome: 1}, 1)


async def test_a_worker_that_stops_reading_holds_its_client_back(fleet):
    router, worker = await fleet()

    async def deaf(request):
        await web.WebSocketResponse().prepare(request)
        request.transport.pause_reading()
        await asyncio.Future()

    async def flood(socket):
        for _ in range(500):
            await socket.send_bytes(bytes(1 << 17))

    worker.answer = deaf
    socket = await connect(router)
    [connection] = router.proxy.server.connections
    sending = asyncio.create_task(flood(socket))
    await until(lambda: not connection.transport.is_reading())
    assert not sending.done()
    sending.cancel()
    connection.reset()


def test_the_closing_frame_is_found_wherever_the_bytes_are_cut():
    lookalike = b"\x88\x02\x03\xf3"
    frames = b"\x81\x04" + lookalike + b"\x82\x7e\x00\x80" + lookalike * 32 + b"\x89\x00"
    frames += b"\x82\x7f" + (8).to_bytes(8) + lookalike * 2
    for closing, code in ((b"\x88\x04\x03\xe8ok", 1000), (b"\x88\x00", 1005), (b"", None)):
        data = frames + closing
        for size in range(1, len(data) + 1):
            scanner = FrameScanner()
            for start in range(0, len(data), size):
                scanner.feed(data[start : start + size])
            assert scanner.close_code == code
