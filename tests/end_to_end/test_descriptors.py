"""A router with few file descriptors, and more clients than that."""

import asyncio
import contextlib
import resource

import psutil
import pytest
from yarl import URL

from tests.support.processes import Router, http
from tests.support.stand_in import StandIn, until

DESCRIPTORS = 160
REQUEST = b'POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 15\r\n\r\n{"prompt": "a"}'


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="it lowers the limit of a running process")
async def test_a_flood_of_connections_is_shed_and_the_routers_own_work_goes_on(start):
    async with StandIn() as worker, contextlib.AsyncExitStack() as flood:
        router = start(Router("--worker-urls", worker.url))
        await asyncio.to_thread(router.ready)
        process = psutil.Process(router.process.pid)
        process.rlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS))
        served = worker.answer
        worker.answer = lambda _: asyncio.Future()

        async def connect(sent):
            reader, writer = await asyncio.open_connection("127.0.0.1", URL(router.url).port)
            flood.callback(writer.close)
            writer.write(sent)
            return reader

        for _ in range(DESCRIPTORS):
            await connect(b"")
        await until(lambda: "is shedding" in router.log)
        for sent in (REQUEST[:-5], REQUEST):
            for _ in range(DESCRIPTORS):
                await connect(sent)
        refusal = await (await connect(REQUEST)).read()
        assert refusal.startswith(b"HTTP/1.1 503") and b"160 file descriptors" in refusal
        assert (await asyncio.to_thread(http.get, f"{router.url}/readiness")).json()["status"] == "ok"
        await until(lambda: worker.open_requests > 30 and process.num_fds() < DESCRIPTORS - 20)

        await flood.aclose()
        await until(lambda: not worker.open_requests)
        worker.answer = served
        assert (await asyncio.to_thread(router.complete, "a")).status_code == 200
        assert "warmroute_failed_attempts_total 0.0" in http.get(f"{router.admin_url}/metrics").text
