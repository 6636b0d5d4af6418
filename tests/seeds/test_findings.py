"""What the simulation has found, as plain tests, since a seed's course changes with the code."""

import asyncio
import random

from router.config.policy_loading import PolicyLoader
from router.fleet.fleet import Fleet
from router.fleet.pools import Pools
from router.replication.canary_reports import CanaryReports
from router.replication.pin_store import PinStore
from router.replication.revision_store import RolloutStore
from router.replication.revisions import State
from router.replication.state_file import FleetPin
from router.rollout.changes import start
from router.rollout.controller import Controller
from router.scheduling.placer import Placer
from tests.seeds.actors import unwarmed_runner
from tests.seeds.network import Network
from tests.seeds.world import BLUE, GREEN
from tests.support.publishing import Publisher, agrees
from tests.support.stand_in import live_router
from worker.net.redis_link import RedisLink
from worker.protocol.feed import Change, encode_message
from worker.protocol.pins import NamedPin
from worker.protocol.redis_layout import FleetKeys


async def test_redis_may_fail_just_after_a_router_has_read_of_a_new_rollout():
    placer = Placer("cache_aware")
    store = RolloutStore(None)

    async def read_and_fail():
        await store.change_alone(start(start(State(), BLUE, "file", 0.0), GREEN, "apply", 0.0))
        raise TimeoutError

    async with asyncio.TaskGroup() as tasks:
        network = Network(random.Random(0))
        pools = Pools(None, None, True, None)
        runner = unwarmed_runner(Fleet(placer), placer, network, None, pools, tasks)
        controller = Controller(runner, store, placer.replicas, BLUE, "file", PolicyLoader(), CanaryReports(None))
        await controller.start()
        store.refresh = read_and_fail
        await controller.tick()
        runner.close()
    assert controller.report()["redis_problem"] == "no answer in time"


async def test_a_last_change_that_is_lost_over_http_is_noticed(monkeypatch):
    def without_changes(message):
        return b'{"type":"lost","version":1}' if isinstance(message, Change) else encode_message(message)

    monkeypatch.setattr("worker.publisher.feed.HEARTBEAT_S", 0.05)
    monkeypatch.setattr("worker.publisher.events_route.encode_message", without_changes)
    async with Publisher() as worker, live_router([worker], None) as router:
        await agrees(router, worker, "http")
        worker.churn()
        await agrees(router, worker, "http")


async def test_routers_agree_when_both_sides_of_a_failover_reach_one_revision_of_the_pins(redis):
    link = RedisLink(redis.url)
    first, second = PinStore(link), PinStore(link)
    await first.put(FleetPin(NamedPin("replicated", prompt="text")))
    replica = redis.client.dump(FleetKeys().pins)
    await first.put(FleetPin(NamedPin("before", prompt="text")))
    await first.refresh()
    redis.client.restore(FleetKeys().pins, 0, replica, replace=True)
    await second.put(FleetPin(NamedPin("after", prompt="text")))
    for store in (first, second):
        await store.refresh()
    assert first.pins == second.pins and "after" in first.pins
    await link.aclose()
