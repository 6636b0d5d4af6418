"""Stand-in engines behind real sidecars, and the prompts and fleet files that the tests send to them."""

import asyncio
import json
import random
import threading

from aiohttp import web

from tests.support.processes import wait_for
from tests.support.zmq_engine import ZmqEngine

HOLD_HEADER = "x-hold"
CHAT = {"messages": [{"role": "user", "content": "Name three rivers and say where each of them meets the sea."}]}


class WatchedEngine(ZmqEngine):
    """Also answers Messages and Responses, and keeps the headers of its latest completion.

    A request with `HOLD_HEADER` stays open until `go_on` is set.
    """

    def __init__(self, *arguments, **options):
        self.go_on = threading.Event()
        self.headers = {}
        self.authorizations = {}  # by path
        super().__init__(*arguments, **options)

    def stop(self):
        self.go_on.set()
        super().stop()

    async def _handle(self, request):
        self.authorizations[request.path] = request.headers.get("Authorization")
        if request.path == "/v1/completions":
            self.headers = {name.lower(): value for name, value in request.headers.items()}
        if HOLD_HEADER in request.headers:
            await asyncio.to_thread(self.go_on.wait)
        if request.path in ("/v1/messages", "/v1/responses", "/v1/embeddings"):
            return web.json_response({"id": "resp_1", "object": request.path})
        return await super()._handle(request)


def prompt(seed, tokens=72):
    """Token ids, so that no tokenizer has a say."""
    return random.Random(seed).choices(range(1000, 9000), k=tokens)


def leased_pool(name):
    """The workers whose id starts with `name`."""
    return {"name": name, "leases": {"id_prefix": name}}


def model(source, *pool_names, min_samples=0, **fields):
    """The model `m`. A rollout to it takes one step, which ends after `min_samples` requests."""
    gates = {"min_samples": min_samples, "max_ttft_ratio": 1000, "max_hit_rate_drop": 1}
    rollout = {"steps": [100], "step_s": 0, "gates": gates}
    return {
        "name": "m",
        "source": str(source),
        "pools": list(map(leased_pool, pool_names)),
        "rollout": rollout,
    } | fields


def write_fleet(path, redis, *models):
    path.write_text(json.dumps({"version": 1, "redis": {"url": redis.url}, "models": models}))
    return path


def add_engine(start, version, redis, name, source, **options):
    """A new engine with the id `name`. Returns its sidecar, which is not ready yet."""
    engine = start(WatchedEngine(model=source, **options))
    return start(version.sidecar(engine, "--id", name, "--redis-url", redis.url))


def caught_up(router, *sidecars):
    """Waits until the router's index holds the last change of each engine."""
    for sidecar in sidecars:
        sidecar.caught_up()
    router.caught_up(*(_Publisher(sidecar) for sidecar in sidecars))


class _Publisher:
    """A sidecar, under the id by which routers know its engine."""

    def __init__(self, sidecar):
        self.id = sidecar.status()["worker"]["id"]
        self.get = sidecar.get


def rollout_reaches(router, **wanted):
    """The router's `/rollout`, once it has these fields."""

    def report():
        found = router.get("/rollout")
        return found if wanted.items() <= found.items() else None

    return wait_for(report)
