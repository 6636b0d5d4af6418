"""Through a live router: workers that are asleep, paused or too small."""

import pytest
from aiohttp import web

from tests.support.stand_in import StandIn, live_router, until

pytestmark = pytest.mark.usefixtures("quick_checks")


class Engine(StandIn):
    """It shows a pause at `pause_path`, as vLLM or SGLang does."""

    def __init__(self, owner="vllm", pause_path="/is_sleeping", max_model_len=None):
        super().__init__(owner=owner)
        self.paused = False
        self.listings = 0
        self._max_model_len = max_model_len
        self.app.add_routes([web.get(pause_path, self._show_pause), web.get("/health", self._health)])

    async def _health(self, _):
        return web.Response()

    async def _show_pause(self, request):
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
