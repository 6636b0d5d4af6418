"""The rules that the pin store and the revision store share, and calls to one store from several tasks."""

import asyncio

import pytest
from msgspec.structs import replace

from router.replication.pin_store import PinStore
from router.replication.revision_store import RolloutStore
from router.replication.revisions import State
from router.replication.state_file import FleetPin, SavedPins, StateFile
from worker.net.redis_link import RedisLink
from worker.protocol.errors import RequestError
from worker.protocol.pins import NamedPin
from worker.protocol.redis_layout import FleetKeys


class Pins:
    def __init__(self, *arguments):
        self.store = PinStore(*arguments)

    async def add(self, name):
        await self.store.put(FleetPin(NamedPin(name, prompt="text")))

    def names(self):
        return sorted(self.store.pins)


class Drains:
    def __init__(self, *arguments):
        self.store = RolloutStore(*arguments)

    async def add(self, name):
        await self.store.change(lambda state: replace(state, drained=(*state.drained, name)), must_last=True)

    def names(self):
        return sorted(self.store.state.drained)


class SlowLink(RedisLink):
    """After `delay_next`, it holds back the next reply to a read of the whole value, until `release` is set."""

    def __init__(self, url):
        super().__init__(url)
        self.delay_next = False
        self.holding = asyncio.Event()
        self.release = asyncio.Event()

    async def call(self, *command):
        reply = await super().call(*command)
        if self.delay_next and (command[0] == "HGETALL" or command[-1] == "state"):
            self.delay_next = False
            self.holding.set()
            await self.release.wait()
        return reply


both_stores = pytest.mark.parametrize("kind", [Pins, Drains])


@pytest.fixture
async def link(redis):
    link = SlowLink(redis.url)
    yield link
    await link.aclose()


@both_stores
async def test_concurrent_changes_and_refreshes_on_two_routers_lose_nothing(link, kind):
    routers = [kind(link), kind(link)]
    calls = []
    for number, name in enumerate("abcdefgh"):
        router = routers[number % 2]
        calls += [router.add(name), router.store.refresh()]
    await asyncio.gather(*calls)
    for router in routers:
        await router.store.refresh()
        assert router.names() == list("abcdefgh")


@both_stores
async def test_a_change_waits_for_a_slow_read_and_is_not_undone_by_it(link, kind):
    ours = kind(link)
    await kind(link).add("theirs")
    link.delay_next = True
    reading = asyncio.create_task(ours.store.refresh())
    await link.holding.wait()
    adding = asyncio.create_task(ours.add("ours"))
    await kind(link).add("third")
    assert not adding.done()
    link.release.set()
    await asyncio.gather(reading, adding)
    assert ours.names() == ["ours", "theirs", "third"]


@both_stores
async def test_a_router_joins_once_and_then_takes_what_the_state_file_holds(link, kind):
    file = StateFile()
    await kind(None, file).add("from another fleet")
    joins = []

    async def join():
        joins.append(True)
        await asyncio.sleep(0)
        await file.keep(revisions=State(), pins=SavedPins())

    router = kind(link, file, join)
    await asyncio.gather(router.add("a"), router.store.refresh())
    assert (router.names(), len(joins)) == (["a"], 1)


@both_stores
async def test_an_emptied_redis_is_filled_again_from_the_state_file(redis, link, kind):
    file = StateFile()
    await kind(link, file).add("a")
    redis.client.flushall()
    await kind(link, file).store.refresh()
    newcomer = kind(link)
    await newcomer.store.refresh()
    assert newcomer.names() == ["a"]


@both_stores
async def test_a_change_that_nothing_can_keep_is_refused(tmp_path, kind):
    file = StateFile(tmp_path)
    router = kind(None, file)
    await router.add("a")
    file.release()
    with pytest.raises(RequestError, match="lost at a restart"):
        await router.add("b")
    assert router.names() == ["a"]


async def test_a_change_made_without_redis_is_written_by_the_next_refresh(link):
    ours = Drains(link)
    theirs = Drains(link)
    await ours.add("a")
    await ours.store.change_alone(replace(ours.store.state, drained=("b",)))
    await ours.store.refresh()
    await theirs.store.refresh()
    assert theirs.names() == ["b"]


async def test_a_change_made_without_redis_yields_to_a_state_that_arrives_meanwhile(link):
    ours = Drains(link)
    await Drains(link).add("theirs")
    link.delay_next = True
    reading = asyncio.create_task(ours.store.refresh())
    await link.holding.wait()
    changing = asyncio.create_task(ours.store.change_alone(State(drained=("outdated",))))
    link.release.set()
    await asyncio.gather(reading, changing)
    assert ours.names() == ["theirs"]


async def test_a_pin_that_this_release_cannot_read_can_be_removed(redis, link):
    redis.client.hset(FleetKeys().pins, mapping={"origin": "x", "revision": 1, "pin:a": '{"version": 2}'})
    await PinStore(link).delete("a")
    assert not redis.client.hexists(FleetKeys().pins, "pin:a")
