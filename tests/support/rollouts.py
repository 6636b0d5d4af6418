"""Fleet files, and steady load on routers while they change."""

import asyncio
import contextlib
import itertools
import json
from collections import Counter

import aiohttp

from router.config.reader import parse_models
from tests.support.traffic import words

QUICK = {"steps": [25, 100], "step_s": 0.2, "gates": {"min_samples": 10, "max_ttft_ratio": 20}}


def pool(name, *workers, **fields):
    return {"name": name, "urls": [worker.url for worker in workers], **fields}


def model(*pools, **fields):
    return {"name": "m", "pools": list(pools), "rollout": QUICK} | fields


def models(*pools, **fields):
    return parse_models([model(*pools, **fields)])


def write_fleet(path, *model_list, **sections):
    path.write_text(json.dumps({"version": 1, **sections, "models": model_list}))
    return path


@contextlib.asynccontextmanager
async def steady_load(*urls, clients=2):
    """Yields the count of replies by (router, status). Every prompt is new."""
    statuses, numbers, stop = Counter(), itertools.count(), asyncio.Event()

    async def client(session, url):
        while not stop.is_set():
            try:
                body = {"model": "m", "prompt": words(next(numbers), 30)}
                async with session.post(f"{url}/v1/completions", json=body) as reply:
                    await reply.read()
                    statuses[url, reply.status] += 1
            except aiohttp.ClientError:
                statuses[url, None] += 1
            await asyncio.sleep(0.01)

    async with aiohttp.ClientSession() as session, asyncio.TaskGroup() as tasks:
        for url in urls * clients:
            tasks.create_task(client(session, url))
        yield statuses
        stop.set()
