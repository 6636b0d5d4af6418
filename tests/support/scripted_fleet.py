"""A running fleet with no sockets, whose workers answer the router's own calls as a test says."""

import asyncio
import contextlib
import json
from collections import Counter

from router.config.reader import parse_models
from router.fleet.control import RefusedError
from router.fleet.fleet import Fleet
from router.fleet.pools import Pools
from router.fleet.route import ModelPlan
from router.fleet.runner import FleetRunner
from router.fleet.transitions import transitions
from router.scheduling.placer import Placer
from tests.support.stand_in import until


def cards(name="m", *adapters, **fields):
    return {"data": [{"id": name, **fields}, *({"id": each, "parent": name} for each in adapters)]}


def position(worker_id, epoch):
    return {"feed": {"id": worker_id, "epoch": epoch, "seq": 0}}


class Leases:
    """As much of the leases as discovery reads. Feeds are not read from Redis."""

    def __init__(self):
        self.by_name = {}
        self.reader = None

    def current(self, _member):
        return None


class ScriptedFleet:
    """`answers` has, by URL, a JSON document, a status or an exception. A key that ends in `/*` answers any path."""

    may_tokenize = False

    def __init__(self):
        self.answers = {}
        self.calls = Counter()
        self.abandoned = []
        self.leases = Leases()
        self.placer = Placer("cache_aware")
        self.fleet = Fleet(self.placer)

    async def call(self, _method, url, **_):
        self.calls[url] += 1
        base = url.removesuffix("/v1/models") if url.endswith("/v1/models") else url.rpartition("/")[0]
        usual = {f"{base}/health": {}, f"{base}/v1/models": cards()}.get(url, 404)
        answer = self.answers.get(f"{base}/*", self.answers.get(url, usual))
        if isinstance(answer, int):
            raise RefusedError(answer, b"")
        if isinstance(answer, Exception):
            raise answer
        return json.dumps(answer).encode()

    async def lines(self, *_):
        await asyncio.Event().wait()
        yield b""

    async def serve(self, *models, drained=()):
        """Each model is as in a fleet file. Returns once every worker has had a check."""
        plans = [ModelPlan(spec, transitions(None, spec)) for spec in parse_models(list(models))]
        await self.runner.configure(plans, set(drained))
        await until(lambda: all(member.probed for member in self.fleet.members.values()))

    async def checks(self, url, count=3):
        """Returns once `url` has been called so many more times."""
        wanted = self.calls[url] + count
        await until(lambda: self.calls[url] >= wanted)

    def urls(self, model="m"):
        return sorted(worker.url for worker in self.fleet.route(model).candidates(model))

    def pool(self, model="m", number=0):
        return list(self.fleet.route(model).shares)[number]

    @contextlib.asynccontextmanager
    async def running(self):
        async def warm(_):
            pass

        async with asyncio.TaskGroup() as tasks:
            pools = Pools(None, "engine", True, None)
            self.runner = FleetRunner(
                self.fleet,
                self.placer,
                self,
                self.leases,
                pools,
                tasks,
                warm,
                lambda url, _: self.abandoned.append(url),
            )
            try:
                yield self
            finally:
                self.runner.close()
