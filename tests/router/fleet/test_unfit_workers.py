"""Through a live router: workers that are asleep, paused or too small, or that have just loaded an adapter."""

import asyncio

import pytest
from aiohttp import web

from router.fleet import health, model_lookups, runner
from tests.support.stand_in import StandIn, live_router, open_stream, sse, until

pytestmark = pytest.mark.usefixtures("quick_checks")


class Engine(StandIn):
    """It shows a pause at `pause_path`, as vLLM or SGLang does."""

    def __init__(self, owner="vllm", pause_path="/is_sleeping", max_model_len=None):
        super().__init__(owner=owner)
        self.paused = False
        self.listings = 0
        self.checks = 0
        self._max_model_len = max_model_len
        self.app.add_routes([web.get(pause_path, self._show_pause), web.get("/health", self._health)])

    async def answer(self, request):
        await until(lambda: not self.paused)
        return await super().answer(request)

    async def _health(self, _):
        return web.Response()

    async def _show_pause(self, request):
        self.checks += 1
        if request.path == "/ready":
            return web.Response(status=503 if self.paused else 200)
        return web.json_response({request.path[1:]: self.paused})

    async def _models(self, _):
        self.listings += 1
        base = {"id": self.model, "owned_by": self._owner, "max_model_len": self._max_model_len}
        return web.json_response({"data": [base, *({"id": name, "parent": self.model} for name in self.adapters)]})


PAUSES = [("vllm", "/is_sleeping"), ("vllm", "/is_paused"), (None, "/is_sleeping"), ("sglang", "/ready")]


async def served_by(router, prompts, **fields):
    replies = [await router.post({"model": "m", "prompt": prompt} | fields) for prompt in prompts]
    return {reply.headers["x-warmroute-worker"] for reply in replies}


def state(router, engine):
    return router.app.fleet.members[engine.url].state


@pytest.mark.parametrize(("owner", "path"), PAUSES)
async def test_a_paused_engine_gets_nothing_until_it_resumes(enter, owner, path):
    sleeper, other = [await enter(Engine(owner, path)) for _ in range(2)]
    router = await enter(live_router([sleeper, other], None, policy="round_robin"))
    sleeper.paused = True
    await until(lambda: state(router, sleeper) == "paused")
    assert await served_by(router, "abcd") == {other.id}
    status = await router.admin("/status")
    assert "workers_paused" in [notice["kind"] for notice in status["notices"]]
    assert path in status["workers"][0]["problems"][0]
    sleeper.paused = False
    await until(lambda: state(router, sleeper) == "ready")
    assert await served_by(router, "efgh") == {sleeper.id, other.id}


async def test_an_engine_that_is_asleep_at_the_start_is_never_ready(enter):
    sleeper = await enter(Engine())
    sleeper.paused = True
    router = await enter(live_router([sleeper], None))
    assert not router.app.fleet.members[sleeper.url].has_served
    assert (await router.post({"model": "m", "prompt": "a"})).status == 503


async def test_long_prompts_go_where_they_fit(enter, renderer):
    short, long = [await enter(Engine(max_model_len=length)) for length in (2048, 32768)]
    router = await enter(live_router([short, long], renderer, policy="round_robin"))
    assert await served_by(router, [[number] * 3000 for number in range(4)]) == {long.id}
    assert await served_by(router, "abcd", max_tokens=4000) == {long.id}
    assert await served_by(router, "abcd", max_tokens=100) == {short.id, long.id}
    explained = await router.admin("/explain", {"model": "m", "prompt": [7] * 3000})
    assert len(explained["workers"]) == 1


CHUNK = {"choices": [{"index": 0, "text": "a", "finish_reason": "stop"}]}


@pytest.mark.parametrize(("owner", "path"), [("vllm", "/is_sleeping"), ("sglang", "/ready")])
async def test_requests_that_wait_in_a_paused_engine_go_elsewhere_and_a_begun_stream_stays(
    enter, monkeypatch, owner, path
):
    monkeypatch.setattr(runner, "PAUSE_GRACE_S", 0.02)
    sleeper, other = [await enter(Engine(owner, path)) for _ in range(2)]
    resumed = asyncio.Event()

    async def answer(request):
        stream = await open_stream(request)
        if b"begun" in await request.read():
            await stream.write(sse(CHUNK))
        await resumed.wait()
        await stream.write(sse(b"[DONE]"))
        return stream

    sleeper.answer = answer
    router = await enter(live_router([sleeper, other], None))
    other.paused = True
    await until(lambda: state(router, other) == "paused")
    begun = await router.session.post(f"{router.url}/v1/completions", json={"prompt": "begun", "stream": True})
    waiting = asyncio.gather(*(router.post({"prompt": prompt, "stream": prompt < "c"}) for prompt in "abcde"))
    await until(lambda: sleeper.open_requests == 6)
    sleeper.paused = True
    await until(lambda: state(router, sleeper) == "paused")
    checks = other.checks
    await until(lambda: other.checks > checks + 10)
    assert sleeper.open_requests == 6  # since no other worker could take them
    other.paused = False
    assert {reply.headers["x-warmroute-worker"] for reply in await waiting} == {other.id}
    resumed.set()
    assert (await begun.read()).endswith(b"[DONE]\n\n")


async def test_an_adapter_can_be_called_the_moment_that_it_is_loaded(enter, renderer, monkeypatch):
    monkeypatch.setattr(health, "MODELS_INTERVAL_S", 1000)
    monkeypatch.setattr(model_lookups, "MIN_INTERVAL_S", 0.05)
    plain, tuned = [await enter(Engine()) for _ in range(2)]
    router = await enter(live_router([plain, tuned], renderer))
    prompt = list(range(200))
    await served_by(router, [prompt])
    listings = tuned.listings
    misses = await asyncio.gather(*(router.post({"model": f"wrong {number}", "prompt": "a"}) for number in range(60)))
    assert {reply.status for reply in misses} == {404}
    assert tuned.listings - listings < 20
    for engine in (plain, tuned):
        engine.adapters[engine.id] = "/weights"
        reply = await router.post({"model": engine.id, "prompt": prompt})
        assert (reply.headers["x-warmroute-worker"], reply.headers["x-warmroute-predicted-tokens"]) == (engine.id, "0")
