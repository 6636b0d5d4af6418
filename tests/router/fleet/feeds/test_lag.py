"""A router that is far from Redis, or reads it more slowly than a worker writes."""

import asyncio
import itertools
import time

import pytest

from router.config.schema import PoolSpec
from router.fleet.feed_lag import KEPT_SIGHTINGS, MAX_LAG_S, FeedLag
from router.fleet.feeds.follower import Follower, feed_sources
from router.fleet.feeds.leases import Leases
from router.fleet.member import Member
from router.fleet.pool import Pool
from router.scheduling.index import BlockIndex
from router.scheduling.placer import Placer
from tests.support.virtual_redis import REDIS_URL, run_with_redis
from worker.protocol.feed import Announcement, Load, Tier, encode_message
from worker.publisher.feed import Feed
from worker.publisher.redis_writer import RedisWriter

URL = "http://w:1"
CHANGES_PER_S = 100


class FarFleet:
    """A busy worker beside Redis, and the part of a router that follows it from 300 ms away."""

    def __init__(self, start, serves_http):
        self.feed = Feed(Announcement("w", URL, ("m",), 16, 1 << 20), Load)
        self.member = Member(URL, Pool("m", PoolSpec(), lambda: None))
        self._serves_http = serves_http
        leases = Leases(REDIS_URL)
        exchange = leases.redis._exchange

        async def from_afar(*arguments, **options):
            await asyncio.sleep(0.3)
            return await exchange(*arguments, **options)

        leases.redis._exchange = from_afar
        follower = Follower(self.member, Placer("cache_aware"), feed_sources(self.member, self, leases), lambda: None)
        for work in (RedisWriter(REDIS_URL, self.feed).run(), leases.run(lambda: None), follower.run()):
            start(work)
        start(self._churn())

    async def lines(self, _url, params):
        if not self._serves_http:
            raise ConnectionRefusedError
        async for messages in self.feed.messages(params.get("epoch"), int(params.get("after", -1))):
            for message in messages:
                yield encode_message(message)

    async def watch(self, seconds):
        """Checks its health once a second. Returns its source, whether it counts as current, and its true lag."""
        seen = []
        for _ in range(seconds):
            await asyncio.sleep(1)
            member = self.member
            position = self.feed.position()
            member.note_position(position)
            member.lag.note_head(position.epoch, position.seq, time.monotonic())
            member.tick(time.monotonic())
            if member.index:
                lag_s = (position.seq - member.index.seq) / CHANGES_PER_S
                seen.append((member.feed_source, member.view.kv_cache.current, lag_s))
        return seen

    async def _churn(self):
        for block in itertools.count(2):
            self.feed.record({block: Tier.DEVICE, block - 1: None}, False)
            await asyncio.sleep(1 / CHANGES_PER_S)


def test_a_distant_redis_is_read_as_fast_as_it_is_written():
    async def scenario(_, start):
        seen = await FarFleet(start, serves_http=False).watch(20)
        assert all(source == "redis" and is_current and lag_s < 1.5 for source, is_current, lag_s in seen[-10:])

    run_with_redis(scenario)


@pytest.mark.parametrize("serves_http", [True, False])
def test_an_index_that_falls_behind_says_so_and_turns_to_the_worker(monkeypatch, serves_http):
    async def scenario(_, start):
        fleet = FarFleet(start, serves_http)
        await fleet.watch(8)
        monkeypatch.setattr("router.fleet.feeds.redis_reader.MAX_READ_CHANGES", 16)
        seen = await fleet.watch(18)
        assert all(lag_s <= MAX_LAG_S + 1.5 for _, is_current, lag_s in seen if is_current)
        source, is_current, lag_s = seen[-1]
        if serves_http:
            assert (source, is_current, fleet.member.problems) == ("http", True, [])
        else:
            assert (source, is_current) == ("redis", False) and abs(fleet.member.feed_lag_s - lag_s) <= 1.5
            assert "s behind its feed" in fleet.member.problems[0]

    run_with_redis(scenario)


def test_a_long_lag_is_never_understated():
    lag = FeedLag()
    for second in range(1, 200):
        lag.note_head("e", second, second)
    lag.advance(200)
    assert [lag.seconds(BlockIndex("e", seq)) for seq in (0, 100, 199)] == [199, 200 - KEPT_SIGHTINGS, 0]
    assert lag.seconds(BlockIndex("earlier", 0)) is None
