"""Parts of routers and workers around the model of Redis, on the virtual clock, so that minutes cost no time."""

import asyncio
import random
from functools import partial

from router.fleet.feeds.leases import Leases
from router.replication.peers import Peers
from router.scheduling.placer import Placer
from router.scheduling.replicas import Replicas
from tests.seeds.clock import run_virtually
from tests.seeds.network import Link, Network

REDIS_URL = "redis+sentinel://sentinel/master"


def run_with_redis(scenario):
    """Calls `scenario(network, start)`. `start` runs a coroutine until the scenario ends, and returns its task."""
    network = Network(random.Random(0))

    async def main():
        async with asyncio.TaskGroup() as group:
            tasks = []

            def start(work):
                tasks.append(group.create_task(work))
                return tasks[-1]

            await scenario(network, start)
            for task in tasks:
                task.cancel()

    link = partial(Link, network)
    run_virtually(main, {"router.fleet.feeds.leases.RedisLink": link, "worker.publisher.redis_writer.RedisLink": link})


class Replica:
    """As much of a router as shares load and sessions with the others."""

    def __init__(self, router_id, start):
        self.changed = asyncio.Event()
        self.replicas = Replicas(router_id, self.changed.set)
        self.placer = Placer("cache_aware", self.replicas)
        self.sessions = self.placer.sessions
        self.task = start(Peers(self.placer, Leases(REDIS_URL), self.changed, lambda: None).run())
