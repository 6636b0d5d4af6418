"""Two real routers on one Redis, in front of stand-in engines that run in the test's own loop."""

import asyncio
import contextlib

import aiohttp
import pytest

from tests.support.processes import Router
from tests.support.rollouts import write_fleet
from tests.support.stand_in import until


class Replicas:
    def __init__(self, routers, session, file):
        self.routers, self.session, self.file = routers, session, file

    async def cli(self, *args, on=0, **options):
        return await asyncio.to_thread(self.routers[on].cli, *args, **options)

    async def admin(self, route, body=None, on=0):
        method, path = route.split()
        async with self.session.request(method, self.routers[on].admin_url + path, json=body) as reply:
            document = await (reply.text() if path == "/metrics" else reply.json())
            return document if reply.ok else (reply.status, document["error"])

    async def post(self, body, on=0, key=None, path="/v1/completions", headers=None):
        headers = (headers or {}) | ({"Authorization": f"Bearer {key}"} if key else {})
        async with self.session.post(self.routers[on].url + path, json=body, headers=headers) as reply:
            reply.data = await reply.read()
            return reply

    async def all_have(self, *engines):
        """Waits until these are the ready workers of every router."""

        async def agree():
            for on in range(len(self.routers)):
                with contextlib.suppress(aiohttp.ClientError):
                    workers = (await self.admin("GET /workers", on=on))["workers"]
                    if {each["id"] for each in workers if each["state"] == "ready"} == {each.id for each in engines}:
                        continue
                return False
            return True

        await until(agree, 60)


@pytest.fixture
async def enter():
    async with contextlib.AsyncExitStack() as stack:
        yield stack.enter_async_context


@pytest.fixture
async def replicas(enter, start, redis, tmp_path):
    session = await enter(aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)))

    async def launch(engines, *models, flags=(), **sections):
        file = write_fleet(tmp_path / "fleet.yaml", *models, **sections) if models else None
        flags = [*(("--config", file) if file else ()), "--redis-url", redis.url, "--tokenize-budget-s", 0, *flags]
        fleet = Replicas([start(Router(*flags)) for _ in range(2)], session, file)
        await fleet.all_have(*engines)

        async def hear_each_other():
            return [(await fleet.admin("GET /stats", on=on))["routers"] for on in (0, 1)] == [2, 2]

        await until(hear_each_other)
        return fleet

    return launch
