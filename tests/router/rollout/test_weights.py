"""Holds, releases and updates of weights. The stand-ins answer a reset as vLLM's source does."""

import asyncio
import json

import pytest
import warmroute
from aiohttp import web

from router.config.limits import QueueLimits
from tests.support.fed_stand_in import FedStandIn
from tests.support.processes import run_cli
from tests.support.stand_in import StandIn, live_router, open_stream, sse, until

BODY = {"model": "m", "prompt": "hello"}
CHUNK = {"id": "cmpl-1", "created": 1, "choices": [{"index": 0, "text": " a", "finish_reason": None}]}
VERSION = "x-warmroute-weights-version"
UPDATE = {"version": "v2", "call": {"path": "/load", "body": {"step": 2}}}


class Engine(StandIn):
    def __init__(self):
        super().__init__("m", "vllm")
        self.calls = []
        self.results = {"/load": (200, {}), "/reset_prefix_cache": (200, {"success": True})}
        self.app.add_routes([web.post(path, self._control) for path in self.results])

    async def _control(self, request):
        self.calls.append((request.path, await request.read(), self.open_requests))
        status, body = self.results[request.path]
        return web.json_response(body, status=status)


@pytest.fixture
def engines(enter, renderer):
    async def start(count=2, **settings):
        started = [await enter(Engine()) for _ in range(count)]
        router = await enter(live_router(started, renderer, policy="round_robin", **settings))
        await until(lambda: len(router.app.fleet.ready()) == count)
        return router, *started

    return start


async def call(router, path, body=None):
    async with router.session.post(router.admin_url + path, json=body or {}) as reply:
        return reply.status, await reply.json()


def code_of(reply):
    return reply.status, json.loads(reply.data)["error"]["code"]


async def test_a_hold_waits_for_what_runs_and_keeps_the_rest_until_the_caches_are_empty(engines):
    router, engine = await engines(1)
    may_end, usual = asyncio.Event(), engine.answer

    async def slow(request):
        await may_end.wait()
        return await usual(request)

    engine.answer = slow
    running = asyncio.create_task(router.post(BODY))
    await until(lambda: engine.received)
    status, late = await call(router, "/weights/hold", {"timeout_s": 0.1})
    assert (status, "The hold stands" in late["error"]["message"]) == (504, True)
    waiting = asyncio.create_task(router.post(BODY))
    may_end.set()
    assert (await call(router, "/weights/hold"))[1]["held"] and VERSION not in (await running).headers
    assert "is held for new weights" in json.dumps(await router.admin("/status"))
    assert (len(engine.received), waiting.done()) == (1, False)
    assert (await call(router, "/weights/release", {"version": "v2"}))[0] == 200
    assert ((await waiting).headers[VERSION], engine.calls) == ("v2", [("/reset_prefix_cache", b"", 0)])


async def test_a_hold_outlives_a_restart_and_its_requests_time_out_by_its_name(enter, renderer, tmp_path):
    engine = await enter(Engine())
    settings = {"state_dir": tmp_path, "queue": QueueLimits(wait_s=0.2)}
    async with live_router([engine], renderer, **settings) as router:
        assert (await call(router, "/weights/hold"))[0] == 200
    async with live_router([engine], renderer, **settings) as router:
        reply = await router.post(BODY)
        assert (code_of(reply), b"weights release" in reply.data) == ((503, "weights_held"), True)
        assert (engine.received, (await call(router, "/weights/release", {"version": "v2"}))[0]) == ([], 200)
    async with live_router([engine], renderer, **settings) as router:
        assert (await router.post(BODY)).headers[VERSION] == "v2"


@pytest.mark.parametrize(
    ("path", "result"),
    [("/load", (500, {})), ("/load", (200, {"success": False})), ("/reset_prefix_cache", (200, {"success": False}))],
)
async def test_an_engine_that_failed_is_named_and_gets_nothing_until_it_is_mended(engines, path, result):
    router, sound, broken = await engines()
    usual, broken.results[path] = broken.results[path], result
    status, reply = await call(router, "/weights/update", UPDATE)
    assert (status, broken.id in reply["error"]["message"], sound.id in reply["error"]["message"]) == (502, True, False)
    assert sound.calls == [("/load", b'{"step":2}', 0), ("/reset_prefix_cache", b"", 0)]
    assert {(await router.post(BODY)).headers["x-warmroute-worker"] for _ in range(4)} == {sound.id}
    assert list((await router.admin("/weights"))["weights"][0]["failed"]) == [broken.id]
    broken.results[path] = usual
    assert (await call(router, "/weights/update", UPDATE))[0] == 200
    await until(lambda: len(router.app.fleet.ready()) == 2)
    replies = [await router.post(BODY) for _ in range(4)]
    assert {(each.headers["x-warmroute-worker"], each.headers[VERSION]) for each in replies} == {
        (sound.id, "v2"),
        (broken.id, "v2"),
    }


async def test_the_hold_stands_if_every_engine_failed(engines):
    router, engine = await engines(1)
    engine.results["/load"] = 500, {}
    assert (await call(router, "/weights/update", UPDATE))[0] == 502
    assert (await router.admin("/weights"))["weights"][0]["held"]


async def test_only_the_operators_word_releases_engines_that_cannot_reset(fleet):
    router, _ = await fleet()
    await call(router, "/weights/hold")
    status, refusal = await call(router, "/weights/release")
    assert (status, "--no-reset" in refusal["error"]["message"]) == (502, True)
    done = await asyncio.to_thread(run_cli, "weights", "release", "--no-reset", "--admin-url", router.admin_url)
    assert (done.returncode, (await router.post(BODY)).status) == (0, 200)


async def test_a_hold_that_aborts_ends_requests_and_blames_no_worker(engines):
    router, *both = await engines()

    async def endless(request):
        if b"stream" in await request.read():
            await (await open_stream(request)).write(sse(CHUNK))
        await asyncio.Future()

    for engine in both:
        engine.answer = endless
    whole = asyncio.create_task(router.post(BODY))
    stream = await router.session.post(f"{router.url}/v1/completions", json=BODY | {"stream": True, "max_tokens": 9})
    await until(lambda: sum(each.open_requests for each in both) == 2)
    assert (await call(router, "/weights/hold", {"mode": "abort"}))[0] == 200
    assert code_of(await whole) == (503, "weights_update")
    assert b'"error"' in b"".join([await stream.content.readline() for _ in range(3)])
    await until(lambda: not any(each.open_requests for each in both))
    assert (sum(len(each.received) for each in both), len(router.app.fleet.ready())) == (2, 2)


async def test_a_broken_stream_is_not_continued_with_other_weights(enter, renderer):
    both = [await enter(FedStandIn()) for _ in range(2)]
    router = await enter(live_router(both, renderer, resume_streams=True))
    await until(lambda: len(router.app.fleet.ready()) == 2)
    may_break = asyncio.Event()

    async def breaking(request):
        reply = await open_stream(request)
        await reply.write(sse(CHUNK))
        await may_break.wait()
        request.transport.abort()
        return reply

    for engine in both:
        engine.answer = breaking
    stream = await router.session.post(f"{router.url}/v1/completions", json=BODY | {"stream": True, "max_tokens": 9})
    assert (await call(router, "/weights/hold", {"timeout_s": 0.05}))[0] == 504
    may_break.set()
    assert b"weights_update" in b"".join([await stream.content.readline() for _ in range(3)])
    assert sum(len(each.received) for each in both) == 1


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("release", {"version": "a\r\nx: y"}, 400),
        ("release", {"version": "é"}, 400),
        ("release", {"version": "unknown"}, 400),
        ("hold", {"model": "another"}, 404),
        ("hold", {"mode": "soon"}, 400),
        ("update", {"version": "v2"}, 400),
        ("update", {"version": "v2", "call": {"path": "@elsewhere/load"}}, 400),
    ],
)
async def test_a_bad_call_takes_no_hold(engines, path, body, status):
    router, engine = await engines(1)
    assert (await call(router, f"/weights/{path}", body))[0] == status
    assert ((await router.post(BODY)).status, engine.calls) == (200, [])


async def test_many_prompts_in_one_call_are_told_of_batch(engines):
    router, *_ = await engines()
    few, many = [await router.post(BODY | {"prompt": ["a"] * count}) for count in (8, 200)]
    assert "x-warmroute-warning" not in few.headers and "warmroute batch" in many.headers["x-warmroute-warning"]
    assert "warmroute batch" in json.dumps(await router.admin("/status"))


async def test_a_program_updates_weights_in_a_block_and_a_failed_block_keeps_the_hold(enter, smollm2):
    engine = await enter(Engine())

    async def version():
        async with router.pick(BODY) as pick:
            return pick.weights_version

    async with warmroute.Router([engine.url], model=smollm2) as router:
        assert await version() is None
        with pytest.raises(OSError, match="no checkpoint"):
            async with router.updating_weights("v2"):
                raise OSError("no checkpoint")
        waiting = asyncio.create_task(version())
        async with router.updating_weights("v3"):
            await asyncio.sleep(0.1)
            assert (waiting.done(), engine.calls) == (False, [])
        assert (await waiting, len(engine.calls)) == ("v3", 1)
