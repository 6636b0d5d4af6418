"""A queue that fills or empties is published without waiting for the heartbeat."""

import asyncio
import json

import pytest

from tests.support.publishing import writing
from tests.support.stand_in import until
from worker.protocol.feed import Announcement, Load, Status
from worker.protocol.redis_layout import FleetKeys, feed_name
from worker.publisher import feed as feed_module
from worker.publisher import redis_writer
from worker.publisher.feed import Feed


class Queue:
    """A feed whose load the test sets."""

    def __init__(self):
        self._waiting = 0
        self.feed = Feed(Announcement("w", "http://127.0.0.1:1", ("m",), 16, 1024), lambda: Load(self._waiting))

    def set(self, waiting):
        self._waiting = waiting
        self.feed.note_queue(bool(waiting))


@pytest.fixture(autouse=True)
def no_heartbeat(monkeypatch):
    monkeypatch.setattr(feed_module, "HEARTBEAT_S", 3600)
    monkeypatch.setattr(redis_writer, "HEARTBEAT_S", 3600)


async def test_a_reader_over_http_is_told_at_once():
    queue, seen = Queue(), []

    async def read():
        async for messages in queue.feed.messages(None, -1):
            seen.extend(message.load.waiting for message in messages if isinstance(message, Status))

    reading = asyncio.create_task(read())
    for waiting in (0, 3, 0):
        queue.set(waiting)
        await until(lambda: seen[-1:] == [waiting])  # noqa: B023
    queue.feed.close()
    await reading
    assert seen == [0, 3, 0]


async def test_the_lease_is_written_at_once(redis):
    queue, lease = Queue(), FleetKeys().feed(feed_name("w", 0)).lease

    def leased_waiting():
        status = redis.client.hget(lease, "status")
        return status and json.loads(status)["load"]["waiting"]

    async with writing(redis.url, queue.feed):
        for waiting in (0, 3, 0):
            queue.set(waiting)
            await until(lambda: leased_waiting() == waiting)  # noqa: B023


async def test_a_queue_that_only_changes_its_length_sends_nothing():
    queue = Queue()
    queue.set(3)
    queue.feed.status()
    queue.set(5)
    await asyncio.sleep(0)
    assert queue.feed.revision == 0
