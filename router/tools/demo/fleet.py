"""The demo's workers."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import aiohttp

from worker.protocol.errors import SetupError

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
