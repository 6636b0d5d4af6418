"""A plain OpenAI server with no feed, whose replies a test can script; and a router in the test's own process."""

import asyncio
import contextlib
import json
import socket
import time

import aiohttp
from aiohttp import web
from yarl import URL

from router.app import running_router
from router.config.router_settings import RouterSettings
from worker.net.http import base_url

USAGE = {"prompt_tokens": 100, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 0}}


def loopback():
    return socket.create_server(("127.0.0.1", 0), backlog=1024)


def sse(*events):
    return b"".join(
        b"data: " + (each if isinstance(each, bytes) else json.dumps(each).encode()) + b"\n\n" for each in events
    )


async def open_stream(request):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    return response


def failing(status):
    async def answer(_):
        return web.json_response({"error": {"message": "from the worker"}}, status=status)

    return answer


async def warm(router, body, *workers):
    """Returns the workers, the one that holds the body first."""
    holder = (await router.post(body)).headers["x-warmroute-worker"]
    for worker in workers:
        worker.received.clear()
    return sorted(workers, key=lambda worker: worker.id != holder)


async def until(condition, timeout_s=15):
    deadline_s = time.monotonic() + timeout_s
    while not (value := await result if asyncio.iscoroutine(result := condition()) else result):
        assert time.monotonic() < deadline_s, f"still false after {timeout_s} s"
        await asyncio.sleep(0.01)
    return value


class StandIn:
    """It has no /health unless a test gives it one. `answer` may be replaced."""

    def __init__(self, model="m", owner=None, tls=None):
        self.model, self._owner, self._tls = model, owner, tls
        self.adapters = {}  # the path of each one's weights
        self.received = []
        self.open_requests = 0
        self._sock = loopback()
        self.url = base_url(self._sock, tls)
        self.id = self.url.partition("://")[2]
        self.app = web.Application(client_max_size=1 << 27)
        self.app.add_routes([web.get("/v1/models", self._models), web.route("*", "/v1/{rest:.+}", self._handle)])

    async def answer(self, request):
        return web.json_response({"choices": [], "usage": USAGE})

    async def __aenter__(self):
        self._runner = web.AppRunner(self.app, handler_cancellation=True, shutdown_timeout=0.01, auto_decompress=False)
        await self._runner.setup()
        await web.SockSite(self._runner, self._sock, backlog=1024, ssl_context=self._tls).start()
        return self

    async def __aexit__(self, *_):
        await self.stop()

    async def stop(self):
        await self._runner.cleanup()

    async def _models(self, _):
        adapters = [{"id": name, "parent": self.model, "root": path} for name, path in self.adapters.items()]
        return web.json_response({"data": [{"id": self.model, "object": "model", "owned_by": self._owner}, *adapters]})

    async def _handle(self, request):
        self.received.append((request, await request.read()))
        self.open_requests += 1
        try:
            return await self.answer(request)
        finally:
            self.open_requests -= 1


class LiveRouter:
    def __init__(self, url, admin_url, parts, session):
        self.url, self.admin_url, self.session = url, admin_url, session
        self.app, self.proxy = parts

    async def post(self, body, path="/v1/completions", **options):
        """Sends bytes as they are and anything else as JSON, and reads the whole reply."""
        data = body if isinstance(body, bytes) else json.dumps(body)
        reply = await self.session.post(URL(self.url + path, encoded=True), data=data, **options)
        reply.data = await reply.read()
        return reply

    @contextlib.asynccontextmanager
    async def raw(self, data=b""):
        """A bare connection to the inference port, on which `data` has been sent."""
        reader, writer = await asyncio.open_connection("127.0.0.1", URL(self.url).port)
        writer.write(data)
        try:
            yield reader, writer
        finally:
            writer.transport.abort()

    async def admin(self, path, body=None):
        async with self.session.request("POST" if body else "GET", self.admin_url + path, json=body) as reply:
            return await (reply.text() if path == "/metrics" else reply.json())

    async def in_flight(self):
        return sum(worker["in_flight"] for worker in (await self.admin("/workers"))["workers"])


@contextlib.asynccontextmanager
async def live_router(workers, renderer, **settings):
    """Runs in a task of its own, since a fixture starts and ends in different ones."""
    sock, admin_sock = loopback(), loopback()
    settings = RouterSettings(worker_urls=[worker.url for worker in workers], drain_s=0.2, **settings)
    started, stop = asyncio.Future(), asyncio.Event()

    async def serve():
        async with running_router(settings, renderer, sock, admin_sock) as parts:
            started.set_result(parts)
            await stop.wait()

    task = asyncio.create_task(serve())
    await asyncio.wait([task, started], return_when=asyncio.FIRST_COMPLETED)
    try:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), auto_decompress=False) as session:
            yield LiveRouter(base_url(sock, settings.tls_cert), base_url(admin_sock), started.result(), session)
    finally:
        stop.set()
        await task
