"""Real engines with their sidecars and Redis, and routers that find the engines by their leases."""

import contextlib
import json
from pathlib import Path

from tests.live.engines import lasting_port
from tests.support.processes import WARMROUTE, Process, Redis, Router, wait_for

TOOLS_TEMPLATE = Path(__file__).parents[1] / "fixtures/templates/tools.jinja"


class Sidecar(Process):
    def __init__(self, engine, redis, state_dir):
        port = lasting_port()
        self.url = f"http://127.0.0.1:{port}"
        flags = ["--engine", engine.name, "--engine-url", engine.url]
        flags += ["--events", engine.events, "--events-bind", "--replay", engine.replay]
        super().__init__(
            [*WARMROUTE, "sidecar", *flags, "--port", port, "--redis-url", redis.url, "--state-dir", state_dir]
        )


class Fleet:
    """`stack` ends what this starts. The engines may still be starting."""

    def __init__(self, stack, engines, state_dir):
        self.engines = engines
        self.redis = stack.enter_context(Redis())
        self.sidecars = [
            stack.enter_context(Sidecar(engine, self.redis, state_dir / str(n))) for n, engine in enumerate(engines)
        ]

    @contextlib.contextmanager
    def router(self, *flags):
        with Router("--redis-url", self.redis.url, "--stream-usage", *flags) as router:
            self.wait_until_followed(router)
            yield router

    def wait_until_followed(self, router):
        for engine in self.engines:
            engine.ready()
        router.ready(workers=len(self.engines))
        wait_for(lambda: all(worker["feed"] and worker["block_size"] for worker in router.workers().values()))


def doctor(router):
    """The exit status, and the checks that are not in order."""
    result = router.cli("doctor", "--json")
    assert result.stdout, result.stderr
    return result.returncode, [check for check in json.loads(result.stdout)["checks"] if check["status"] != "ok"]
