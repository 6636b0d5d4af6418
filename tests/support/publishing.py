"""A stand-in whose cache changes at random, and that publishes it to Redis."""

import asyncio
import contextlib
import random

from router.scheduling.index import ON_DEVICE, ON_HOST
from tests.support.fed_stand_in import FedStandIn
from tests.support.stand_in import until
from worker.protocol.feed import Tier
from worker.publisher.redis_writer import RedisWriter

NAME = "w {1}:é"


class Publisher(FedStandIn):
    def __init__(self, fingerprint=None, name=NAME):
        super().__init__(fingerprint=fingerprint, name=name)
        self.rng, self.tiers = random.Random(0), {}

    def restart(self):
        super().restart()
        self.tiers = {}

    def churn(self, count=50):
        moves = {
            self.rng.randrange(30_000) << 40: self.rng.choice([Tier.DEVICE, Tier.HOST, None]) for _ in range(count)
        }
        self.tiers = {block: tier for block, tier in (self.tiers | moves).items() if tier}
        self.feed.publish(moves, False)

    def equals(self, index):
        on_host = {block for block, tier in self.tiers.items() if tier is Tier.HOST}
        return index is not None and dict(index.tiers.items()) == {
            h: ON_HOST if h in on_host else ON_DEVICE for h in self.tiers
        }


@contextlib.asynccontextmanager
async def writing(url, feed):
    writer = RedisWriter(url, feed)
    task = asyncio.create_task(writer.run())
    try:
        yield writer
    finally:
        task.cancel()
        await asyncio.wait([task])


async def agrees(router, worker, source):
    def check():
        member = router.app.fleet.members.get(worker.url)
        following = member and (member.state, member.feed_source) == ("ready", source)
        return following and worker.equals(member.view.kv_cache.index)

    await until(check)
