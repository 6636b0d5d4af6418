"""A live fleet with something in every part of the status page and the dashboard, and ways to make it ill."""

from tests.support.processes import Redis, Router, Worker, http, wait_for
from tests.support.rollouts import model, pool, write_fleet
from tests.support.traffic import tokens, words

CACHE_TOKENS = 1024


class WatchedFleet:
    """Two real workers, Redis, and a router with a fleet file and a pin."""

    def __init__(self, start, folder, source, ids=("first", "second"), pin="support"):
        self.redis, self._source = start(Redis()), str(source)
        flags = "--redis-url", self.redis.url, "--cache-tokens", CACHE_TOKENS
        self.workers = [start(Worker(source, "--id", name, *flags)) for name in ids]
        self._pins = [{"name": pin, "replicas": 2, "messages": [{"role": "system", "content": words("pin", 60)}]}]
        served = self._model(pool("blue", *self.workers))
        self.file = write_fleet(folder / "fleet.yaml", served, redis={"url": self.redis.url})
        self.router = start(Router("--config", self.file))

    def ready(self):
        self.router.ready(len([worker.ready() for worker in self.workers]))
        wait_for(lambda: self.router.get("/pins")["pins"][0]["actual"] == 2)
        return self

    def chat(self, seed, **options):
        body = {"model": "m", "messages": [{"role": "user", "content": words(seed, 80)}], "max_tokens": 4}
        body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        return self.router.record(self.router.post("/v1/chat/completions", body, **options))

    def thrash(self):
        """Cycles through twice as many tokens as the fleet holds."""

        def cycle():
            for seed in range(12):
                self.router.record(self.router.complete(tokens(seed, CACHE_TOKENS // 3), model="m"))
            return self.router.get("/stats")["thrashing"]

        wait_for(cycle, 120)

    def roll_out(self, *workers, **rollout):
        body = {"models": [self._model(pool("green", *workers), rollout=rollout)]}
        http.post(f"{self.router.admin_url}/rollout", json=body).raise_for_status()

    def _model(self, *pools, **fields):
        return model(*pools, source=self._source, pins=self._pins, **fields)
