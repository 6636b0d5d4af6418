"""The demo's workers, and a new router in front of their emptied caches for each policy."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator

import aiohttp

from worker.net.http import base_url
from worker.protocol.errors import SetupError
from worker.rendering.renderer import Renderer

from ...app import running_router
from ...config.router_settings import RouterSettings
from ...config.schema import LocalSource, PoolSpec
from ...fleet.discovery.local import LocalWorkers
from ...fleet.pool import Pool

POLL_S = 0.1
_FIRST_REQUEST = {"prompt": "Hello " * 64, "max_tokens": 2}  # so that no policy pays for a worker's first step


@contextlib.asynccontextmanager
async def running_workers(model: str, count: int, flags: list[str]) -> AsyncIterator[list[str]]:
    """Gives their URLs once each has answered."""
    pool = Pool("", PoolSpec(source=model, local=LocalSource(workers=count)), lambda: None)
    local = LocalWorkers(flags, {})
    supervising = asyncio.create_task(local.run(pool))
    try:
        while not (pool.endpoints and all(await asyncio.gather(*map(_answers, pool.endpoints)))):
            if pool.fatal_error:
                raise SetupError(pool.fatal_error)
            await asyncio.sleep(POLL_S)
        await asyncio.gather(*(_post(f"{url}/v1/completions", _FIRST_REQUEST) for url in pool.endpoints))
        yield list(pool.endpoints)
    finally:
        local.stopping = True
        supervising.cancel()
        await asyncio.wait([supervising])


@contextlib.asynccontextmanager
async def cold_router(worker_urls: list[str], renderer: Renderer, policy: str) -> AsyncIterator[str]:
    await asyncio.gather(*(_post(f"{url}/reset_prefix_cache", {}) for url in worker_urls))
    settings = RouterSettings(worker_urls=worker_urls, policy=policy, fixed_policy=True, drain_s=0.1)
    with socket.create_server(("127.0.0.1", 0)) as sock:
        async with running_router(settings, renderer, sock, None) as (app, _):
            while len(app.fleet.ready()) < len(worker_urls):
                if any(member.state == "down" for member in app.fleet.members.values()):
                    raise SetupError("a worker has stopped: if memory ran out, try fewer --workers")
                await asyncio.sleep(POLL_S)
            yield base_url(sock)


async def _answers(url: str) -> bool:
    try:
        async with aiohttp.request("GET", f"{url}/health") as reply:
            return reply.ok
    except (aiohttp.ClientError, TimeoutError):
        return False


async def _post(url: str, body: object) -> None:
    try:
        async with aiohttp.request("POST", url, json=body, raise_for_status=True):
            pass
    except (aiohttp.ClientError, TimeoutError) as error:
        raise SetupError(f"a worker failed: {error}") from None
