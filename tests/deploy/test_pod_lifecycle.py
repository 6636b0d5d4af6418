"""Pods that stop and vanish, as real processes show them at their sockets."""

import asyncio
import contextlib
import json
import signal
import socket
from asyncio import to_thread as run

import aiohttp
import httpx
import pytest
from aiohttp import web

from tests.support.mock_kubernetes import MockKubernetes, endpoint
from tests.support.processes import Router, Worker, http, wait_for
from tests.support.stand_in import USAGE, StandIn, open_stream, sse, until
from tests.support.zmq_engine import Sidecar, ZmqEngine
from worker.protocol.redis_layout import FleetKeys, feed_name

PROMPT = "A long opening that every turn of this conversation repeats. " * 40
# The slow one outlasts half of the default drain, and every other timeout of the router's.
STREAM_SECONDS = [0, pytest.param(90, marks=pytest.mark.slow)]
FIRST, REST = sse({"choices": [{"text": "first"}]}), sse({"choices": [{"text": "last"}]}, b"[DONE]")


class Pod(StandIn):
    """Its streams stop halfway until `finish` is set. It keeps no connection of the request path open."""

    def __init__(self):
        super().__init__()
        self.port = int(self.id.partition(":")[2])
        self.finish = asyncio.Event()

    async def answer(self, request):
        if not (await request.json()).get("stream"):
            response = web.json_response({"choices": [], "usage": USAGE})
            response.force_close()
            return response
        response = await open_stream(request)
        await response.write(FIRST)
        await self.finish.wait()
        await response.write(REST)
        return response

    def vanish(self):
        """New connections get no answer at all, as at a deleted pod's address. Returns what fills its backlog."""
        asyncio.get_running_loop().remove_reader(self._sock)
        self._sock.listen(0)
        return socket.create_connection(("127.0.0.1", self.port))


class Cluster:
    def __init__(self, api, pods, file, session):
        self.api, self.pods, self.file, self._session = api, {pod.id: pod for pod in pods}, file, session
        for pod in pods:
            self.show(pod)

    def show(self, pod, address="127.0.0.1", **conditions):
        self.api.put(pod.id, [endpoint(address, pod.id, **conditions)], ports=[("http", pod.port)])

    async def send(self, router, session=None, **fields):
        headers = {"x-session-id": session} if session else {}
        body = {"model": "m", "prompt": PROMPT} | fields
        return await self._session.post(f"{router.url}/v1/completions", json=body, headers=headers)

    async def served_by(self, router, session=None, **fields):
        async with await self.send(router, session, **fields) as reply:
            assert reply.status == 200, await reply.text()
            return self.pods[reply.headers["x-warmroute-worker"]]

    async def begin_stream(self, router, session):
        stream = await self.send(router, session, stream=True)
        assert await stream.content.readexactly(len(FIRST)) == FIRST
        return stream, self.pods[stream.headers["x-warmroute-worker"]]


@pytest.fixture
async def cluster(tmp_path):
    async with contextlib.AsyncExitStack() as stack:
        api = await stack.enter_async_context(MockKubernetes())
        pods = [await stack.enter_async_context(Pod()) for _ in range(3)]
        session = await stack.enter_async_context(aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=110)))
        source = {"service": "engines", "namespace": api.namespace, "api_url": api.url}
        file = tmp_path / "fleet.yaml"
        file.write_text(json.dumps({"version": 1, "models": [{"name": "m", "pools": [{"kubernetes": source}]}]}))
        yield Cluster(api, pods, file, session)


async def shows(router, condition):
    await run(wait_for, lambda: condition({name: worker["state"] for name, worker in router.workers().items()}))


def refuses(url):
    try:
        return not http.get(f"{url}/health")
    except httpx.TransportError as error:
        return isinstance(error, httpx.ConnectError)


@pytest.mark.parametrize("stream_s", STREAM_SECONDS)
async def test_a_terminating_pod_finishes_its_stream_and_its_sessions_move_once(cluster, start, stream_s):
    router = await run(start(Router("--config", cluster.file)).ready, 3)
    warm = await cluster.served_by(router, "chat")
    stream, streaming = await cluster.begin_stream(router, "chat")
    assert streaming is warm

    cluster.show(warm, ready=False, serving=True, terminating=True)
    await shows(router, lambda states: states[warm.id] == "draining")
    home = await cluster.served_by(router, "chat")
    await asyncio.gather(*(cluster.served_by(router, f"new {number}") for number in range(20)))
    assert {await cluster.served_by(router, "chat", prompt=f"turn {number}") for number in range(10)} == {home}
    assert (home is warm, len(warm.received)) == (False, 2)

    await asyncio.sleep(stream_s)
    cluster.api.delete(warm.id)
    await shows(router, lambda states: warm.id not in states)
    warm.finish.set()
    assert await stream.read() == REST

    cluster.show(warm)  # its replacement has the same address
    await shows(router, lambda states: states.get(warm.id) == "ready")
    assert {await cluster.served_by(router, "chat") for _ in range(5)} == {home}


@pytest.mark.parametrize("stream_s", STREAM_SECONDS)
async def test_a_stopping_router_finishes_its_stream_and_another_keeps_its_sessions(cluster, start, redis, stream_s):
    flags = "--config", cluster.file, "--redis-url", redis.url
    stopping, other = start(Router(*flags, "--shutdown-delay-s", 2)), start(Router(*flags))
    await asyncio.gather(run(stopping.ready, 3), run(other.ready, 3))
    stream, home = await cluster.begin_stream(stopping, "chat")

    stopping.signal(signal.SIGTERM)
    await run(wait_for, lambda: http.get(f"{stopping.admin_url}/readiness").status_code == 503)
    assert await cluster.served_by(stopping, "chat") is home  # a Service takes a moment to notice
    await run(wait_for, lambda: refuses(stopping.url))
    assert {await cluster.served_by(other, "chat", prompt=f"turn {number}") for number in range(10)} == {home}

    await asyncio.sleep(stream_s)
    assert (await run(http.get, f"{stopping.admin_url}/liveness")).status_code == 200
    home.finish.set()
    assert await stream.read() == REST
    assert await run(stopping.process.wait, 30) == 0


async def test_a_stream_that_outlasts_the_drain_is_cut_visibly(cluster, start):
    router = await run(start(Router("--config", cluster.file, "--drain-s", 0)).ready, 3)
    stream, pod = await cluster.begin_stream(router, "chat")
    router.signal(signal.SIGTERM)
    assert await run(router.process.wait, 30) == 0
    with pytest.raises(aiohttp.ClientPayloadError):
        await stream.read()
    await until(lambda: not pod.open_requests)


async def test_pods_deleted_behind_a_broken_watch_cost_no_request_and_then_leave(cluster, start):
    api, router = cluster.api, await run(start(Router("--config", cluster.file)).ready, 3)
    gone = await cluster.served_by(router, "chat")
    second, third = (pod for pod in cluster.pods.values() if pod is not gone)
    await until(lambda: api.watching)
    api.verbs = set()
    api.send("cut")
    api.delete(gone.id)
    api.compact()

    with gone.vanish():
        async with asyncio.timeout(30), await cluster.send(router, "chat") as reply:  # the kernel would try for minutes
            assert (reply.status, (await run(router.record, reply))["failed_on"]) == (200, [gone.id])
    assert gone.id in await run(router.workers)
    api.verbs = {"list", "watch"}
    await shows(router, lambda states: states == {second.id: "ready", third.id: "ready"})

    cluster.show(second, address=None)
    await shows(router, lambda states: states == {third.id: "ready"})
    assert await cluster.served_by(router, "chat") is third

    cluster.show(third, address=None)
    await shows(router, lambda states: not states)
    async with await cluster.send(router) as reply:
        assert (reply.status, "none has been found" in await reply.text()) == (503, True)
    assert (await run(http.get, f"{router.admin_url}/readiness")).status_code == 503
    (pool,) = (await run(router.get, "/rollout"))["pools"]
    assert pool["problem"] == "the service llm/engines has no endpoints"


def test_a_stopping_worker_gives_up_its_lease_and_finishes_its_stream(start, redis, tiny_model):
    worker = start(Worker(tiny_model, "--redis-url", redis.url)).ready()
    lease = FleetKeys().feed(feed_name(worker.id, 0)).lease
    wait_for(lambda: redis.client.exists(lease))
    body = {"prompt": "hi", "max_tokens": 200, "ignore_eos": True, "stream": True}
    body["stream_options"] = {"include_usage": True}
    with http.stream("POST", f"{worker.url}/v1/completions", json=body) as stream:
        lines = stream.iter_lines()
        next(lines)
        worker.signal(signal.SIGTERM)
        wait_for(lambda: refuses(worker.url))
        assert not redis.client.exists(lease)
        *_, usage, done = filter(None, lines)
    assert (json.loads(usage.removeprefix("data: "))["usage"]["completion_tokens"], done) == (200, "data: [DONE]")
    assert worker.process.wait(30) == 0


def test_a_stopping_sidecar_publishes_through_its_drain_and_then_gives_up_its_lease(start, redis):
    engine = start(ZmqEngine())
    sidecar = start(Sidecar(engine, "--redis-url", redis.url, "--drain-s", 3)).ready()
    keys = FleetKeys().feed(feed_name(engine.id, 0))
    wait_for(lambda: redis.client.exists(keys.lease))
    sidecar.signal(signal.SIGTERM)
    engine.complete(list(range(64)))
    wait_for(lambda: redis.client.scard(keys.blocks) == 4)
    assert sidecar.process.wait(30) == 0
    assert not redis.client.exists(keys.lease, keys.blocks)
