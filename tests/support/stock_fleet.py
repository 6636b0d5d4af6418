"""A real router and Redis, to which tests add stand-in engines behind real sidecars."""

import itertools

from tests.support.processes import wait_for
from tests.support.traffic import cached
from tests.support.zmq_engine import Sidecar, ZmqEngine

_model_numbers = itertools.count()


class StockFleet:
    """Its engines serve a model name of their own, so that several tests can share a router."""

    def __init__(self, router, redis, start):
        self.router, self.redis = router, redis
        self.model = f"model-{next(_model_numbers)}"
        self.sidecars = {}
        self._start = start

    def add(self, dialect="vllm", *, kind=ZmqEngine, flags=(), **options):
        engine = self._start(kind(dialect, name=self.model, **options))
        self.sidecars[engine] = self._start(Sidecar(engine, "--redis-url", self.redis.url, *flags))
        return engine

    def ready(self):
        for engine, sidecar in self.sidecars.items():
            sidecar.ready()
            wait_for(lambda: [each["state"] for each in self.seen(engine)] == ["ready"] * engine.ranks)  # noqa: B023
        self.caught_up()

    def seen(self, engine):
        """The router's entry for each of the engine's ranks."""
        return [worker for worker in self.router.workers().values() if worker["url"] == engine.url]

    def caught_up(self):
        """Waits until the router's index holds each engine's last batch."""

        def agrees(sidecar):
            published = [[feed["epoch"], feed["seq"]] for feed in sidecar.get("/health")["feeds"]]
            return [worker["feed_position"] for worker in self.seen(sidecar.engine)] == published

        for sidecar in self.sidecars.values():
            sidecar.caught_up()
        wait_for(lambda: all(map(agrees, self.sidecars.values())))

    def explain(self, prompt, **fields):
        return self.router.explain({"model": self.model, "prompt": prompt} | fields)

    def held(self, prompt, **fields):
        """The tokens that the router expects each worker to have."""
        return {worker["id"]: worker["cached_tokens"] for worker in self.explain(prompt, **fields)["workers"]}

    def send(self, prompt, **fields):
        return self.post("/v1/completions", {"prompt": prompt} | fields)

    def post(self, path, body):
        """The worker, the reason, the predicted tokens and the engine's own count."""
        reply = self.router.post(path, {"model": self.model} | body)
        cached_tokens = cached(reply)
        self.router.record(reply)
        worker, reason, predicted = (
            reply.headers[f"x-warmroute-{n}"] for n in ("worker", "reason", "predicted-tokens")
        )
        return worker, reason, int(predicted), cached_tokens
