"""`--processes`: several processes on one port, which act as one router."""

import asyncio
import contextlib
import signal

import aiohttp
import psutil
import pytest

from router.app import running_router
from router.config.router_settings import RouterSettings
from router.processes import supervisor
from router.settings import RuntimeContext
from tests.support.fed_stand_in import hold_streams
from tests.support.processes import Router, free_port
from tests.support.rollouts import model, pool, steady_load, write_fleet
from tests.support.stand_in import StandIn, failing, loopback, until
from tests.support.traffic import words
from tests.support.websockets import echo


class Processes:
    def __init__(self, router, session):
        self.router, self.session = router, session

    @property
    def serving(self):
        return sorted(psutil.Process(self.router.process.pid).children(), key=lambda each: each.pid)

    async def post(self, body, **headers):
        async with self.session.post(f"{self.router.url}/v1/completions", json=body, headers=headers) as reply:
            await reply.read()
            return reply

    async def through(self, number, body, **headers):
        """A stopped process accepts nothing, so the other takes the request."""
        other = self.serving[1 - number]
        other.suspend()
        try:
            await until(lambda: other.status() == psutil.STATUS_STOPPED)
            await until(self._is_ready)
            return await self.post(body, **headers)
        finally:
            other.resume()

    async def _is_ready(self):
        async with self.session.get(f"{self.router.url}/readiness") as reply:
            return reply.status == 200

    async def shows(self, path, condition):
        async def holds():
            return condition(await asyncio.to_thread(self.router.get, path))

        await until(holds)


@pytest.fixture
async def two():
    async with contextlib.AsyncExitStack() as stack:
        session = await stack.enter_async_context(
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True))
        )
        workers = [await stack.enter_async_context(StandIn()) for _ in range(3)]

        async def start(*flags):
            router = stack.enter_context(Router("--processes", 2, *flags))
            await asyncio.to_thread(router.ready)
            await until(lambda: len(Processes(router, session).serving) == 2)
            return Processes(router, session)

        yield start, workers


@pytest.mark.parametrize("shared", [False, True], ids=["alone", "with Redis"])
async def test_they_share_sessions_prefixes_load_and_statistics(two, request, shared):
    start, workers = two
    flags = ["--worker-urls", *(worker.url for worker in workers)]
    flags += ["--redis-url", request.getfixturevalue("redis").url] if shared else []
    fleet = await start(*flags)
    await fleet.through(1, [])  # so that it is there to hear of the next request
    first = await fleet.through(0, {"prompt": words(1, 200)}, **{"x-session-id": "s"})
    await fleet.shows("/stats", lambda stats: (stats["sessions"], stats["requests"].get("served")) == (1, 1))
    again = await fleet.through(1, {"prompt": words(2, 200)}, **{"x-session-id": "s"})
    same = await fleet.through(1, {"prompt": words(1, 200)})
    assert [reply.headers["x-warmroute-reason"] for reply in (again, same)] == ["session", "approximate_match"]
    assert len({reply.headers["x-warmroute-worker"] for reply in (first, again, same)}) == 1
    await fleet.shows("/stats", lambda s: (s["requests"]["served"], s["prompt_tokens"], s["routers"]) == (3, 300, 1))
    await fleet.shows("/stats", lambda stats: stats["unrendered_requests"] == {"/v1/completions": 3})
    assert fleet.router.record(first)["outcome"] == "served"

    for worker in workers:
        worker.answer = echo
    async with fleet.session.ws_connect(f"{fleet.router.url}/v1/realtime") as socket:
        assert await socket.receive_str() == "hello"
        await fleet.shows("/workers", lambda found: sum(worker["in_flight"] for worker in found["workers"]) == 1)
    await fleet.shows("/stats", lambda stats: stats["requests"]["served"] == 4)

    gate = hold_streams(*workers)
    streams = [asyncio.create_task(fleet.post({"prompt": words(seed, 9), "stream": True})) for seed in range(6)]
    await fleet.shows("/workers", lambda found: sum(worker["in_flight"] for worker in found["workers"]) == 6)
    if shared:
        with Router(*flags) as other:
            await asyncio.to_thread(other.ready, 3)
            await until(lambda: sum(worker["other_in_flight"] for worker in other.workers().values()) == 6)
            assert (other.get("/stats")["sessions"], other.get("/stats")["routers"]) == (1, 2)
    fleet.router.signal(signal.SIGTERM)
    serving = fleet.serving
    await fleet.shows("/readiness", lambda reply: "error" in reply)
    gate.set()
    assert [reply.status for reply in await asyncio.gather(*streams)] == [200] * 6
    assert await asyncio.to_thread(fleet.router.process.wait, 30) == 0 and not any(s.is_running() for s in serving)


async def test_a_crashed_process_is_replaced_and_orphans_end(two):
    start, workers = two
    fleet = await start("--worker-urls", workers[0].url)
    await fleet.through(0, {"prompt": "a"}, **{"x-session-id": "s"})
    await fleet.shows("/stats", lambda stats: stats["unrendered_requests"])
    victim, survivor = fleet.serving
    victim.kill()
    await until(lambda: len(fleet.serving) == 2 and victim not in fleet.serving)
    reply = await fleet.through(1 - fleet.serving.index(survivor), {"prompt": "b"}, **{"x-session-id": "s"})
    assert reply.headers["x-warmroute-reason"] == "session"
    await fleet.shows("/stats", lambda stats: stats["unrendered_requests"] == {"/v1/completions": 2})
    serving = fleet.serving
    fleet.router.kill()
    await until(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in serving))


async def test_a_second_signal_ends_every_process_in_mid_reply(two):
    start, workers = two
    fleet = await start("--worker-urls", workers[0].url)
    hold_streams(workers[0])
    stream = asyncio.create_task(fleet.post({"prompt": "a", "stream": True}))
    await until(lambda: workers[0].open_requests)
    serving = fleet.serving
    fleet.router.signal(signal.SIGTERM)
    await fleet.shows("/readiness", lambda reply: "error" in reply)
    fleet.router.signal(signal.SIGTERM)
    assert await asyncio.to_thread(fleet.router.process.wait, 30) == -signal.SIGTERM
    await until(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in serving))
    with pytest.raises(aiohttp.ClientError):
        await stream


async def test_a_process_that_hangs_at_start_is_replaced_and_does_not_hold_up_a_stop(monkeypatch):
    hanging = ["sh", "-c", "trap '' TERM; exec sleep 600"]
    settings = RouterSettings(worker_urls=[f"http://127.0.0.1:{free_port()}"], processes=2)
    before = set(psutil.Process().children())
    monkeypatch.setattr(supervisor, "START_S", 0.1)
    monkeypatch.setattr(supervisor, "RESTART_DELAY_S", 0)
    monkeypatch.setattr(supervisor, "LAST_START_S", 0)
    async with running_router(settings, None, loopback(), None, RuntimeContext(serving_command=hanging)) as (_, front):
        await until(lambda: front.stats().replaced_processes >= 2)
    monkeypatch.setattr(supervisor, "START_S", 600)
    async with asyncio.timeout(30):
        async with running_router(settings, None, loopback(), None, RuntimeContext(serving_command=hanging)):
            await until(lambda: [each.name() for each in set(psutil.Process().children()) - before] == ["sleep"] * 2)
    assert set(psutil.Process().children()) <= before


async def test_a_rollout_is_judged_on_what_the_processes_see(two, tmp_path):
    start, (blue, bad, green) = two
    bad.answer, rules = failing(500), {"steps": [50, 100], "step_s": 0.3, "gates": {"max_ttft_ratio": 1000}}
    files = [write_fleet(tmp_path / f"{w.id}.yaml", model(pool(w.id, w), rollout=rules)) for w in (blue, bad, green)]
    fleet = await start("--config", files[0])
    async with steady_load(fleet.router.url) as statuses:
        results = [await asyncio.to_thread(fleet.router.cli, "apply", file, "--wait") for file in files[1:]]
    assert ([result.returncode for result in results], {status for _, status in statuses}) == ([1, 0], {200})
    assert (await fleet.post({"model": "m", "prompt": "a"})).headers["x-warmroute-worker"] == green.id


async def test_a_tenants_limit_holds_across_the_processes(two, tmp_path):
    start, (worker, *_) = two
    gate = hold_streams(worker)
    access = {"tenants": [{"name": "x", "api_keys": ["key-of-x"], "max_concurrent": 2}]}
    fleet = await start("--config", write_fleet(tmp_path / "fleet.yaml", model(pool("a", worker)), access=access))
    body, key = {"model": "m", "prompt": "a", "stream": True}, {"Authorization": "Bearer key-of-x"}
    running = [asyncio.create_task(fleet.post(body, **key)) for _ in range(2)]
    await until(lambda: worker.open_requests == 2)
    assert [(await fleet.through(number, body, **key)).status for number in range(2)] == [429, 429]
    gate.set()
    assert [reply.status for reply in await asyncio.gather(*running)] == [200, 200]
