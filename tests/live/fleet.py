"""Two real vLLM engines with their sidecars, Redis, and a router that finds them by their leases."""

import contextlib
import json
from collections import Counter
from typing import NamedTuple

from tests.live.engines import Vllm, lasting_port
from tests.support.processes import WARMROUTE, Process, Redis, Router, wait_for


class Outcome(NamedTuple):
    path: str
    worker: str
    predicted_tokens: int
    cached_tokens: int


class Sidecar(Process):
    def __init__(self, engine, redis, state_dir):
        port = lasting_port()
        self.url = f"http://127.0.0.1:{port}"
        flags = ["--engine-url", engine.url, "--events", engine.events, "--events-bind", "--replay", engine.replay]
        super().__init__(
            [*WARMROUTE, "sidecar", *flags, "--port", port, "--redis-url", redis.url, "--state-dir", state_dir]
        )


class Fleet:
    def __init__(self, stack, model, block_size, template, folder):
        flags = ["--chat-template", template] if template else []
        self.redis = stack.enter_context(Redis())
        self.engines = [stack.enter_context(Vllm(model, block_size, *flags, cache_tokens=1088)) for _ in range(2)]
        self.sidecars = [
            stack.enter_context(Sidecar(engine, self.redis, folder / str(n))) for n, engine in enumerate(self.engines)
        ]
        self.router = stack.enter_context(
            Router("--redis-url", self.redis.url, "--model", model, "--stream-usage", *flags)
        )
        self.ready()

    def ready(self):
        for engine in self.engines:
            engine.ready()
        self.router.ready(workers=2)
        wait_for(lambda: all(worker["feed"] and worker["block_size"] for worker in self.router.workers().values()))

    def epoch(self, engine):
        return (self.router.workers()[engine.id]["feed_position"] or [None])[0]

    def send(self, traffic, requests):
        """One request at a time, each as soon as the last has ended: nothing waits for the feeds."""
        outcomes = []
        for _ in range(requests):
            conversation = traffic.next_conversation()
            reply = self.router.post(conversation.path, conversation.body())
            assert reply.is_success, reply.text
            worker, predicted = reply.headers["x-warmroute-worker"], int(reply.headers["x-warmroute-predicted-tokens"])
            outcomes.append(Outcome(conversation.path, worker, predicted, conversation.cached_tokens(reply.json())))
            conversation.advance(reply.json())
        return outcomes

    def missed_tokens(self):
        return Counter(self.router.get("/stats")["missed_tokens"])


@contextlib.contextmanager
def running_fleet(model, block_size, template, folder):
    with contextlib.ExitStack() as stack:
        yield Fleet(stack, model, block_size, template, folder)


def doctor(router):
    """The exit status, and the checks that are not in order."""
    result = router.cli("doctor", "--json")
    assert result.stdout, result.stderr
    return result.returncode, [check for check in json.loads(result.stdout)["checks"] if check["status"] != "ok"]
