"""What routers write to Redis, and believe of each other, after it has paused or lost data."""

import asyncio
import time

import pytest

from router.replication.missing_sessions import REST_AFTER_S
from tests.support.virtual_redis import Replica, run_with_redis
from worker.protocol.redis_layout import FleetKeys

SESSIONS = 600
SETTLE_S = 3 * REST_AFTER_S


def stored(network):
    return network.redis.run("XLEN", FleetKeys().sessions)


def bind(router, keys):
    for key in keys:
        router.sessions.bind(key, "w", time.monotonic())


async def fleet_with_sessions(start):
    routers = [Replica(name, start) for name in "abcd"]
    bind(routers[0], range(SESSIONS))
    await asyncio.sleep(3)
    assert [len(router.sessions) for router in routers] == [SESSIONS] * 4
    return routers


@pytest.mark.parametrize("pause_s", [2.5, 10])
def test_a_pause_that_loses_nothing_adds_only_the_new_sessions(pause_s):
    async def scenario(network, start):
        routers = await fleet_with_sessions(start)
        network.redis_state = "frozen"
        bind(routers[1], [SESSIONS])
        await asyncio.sleep(pause_s)
        network.redis_state = "well"
        await asyncio.sleep(SETTLE_S)
        assert (stored(network), len(routers[2].sessions)) == (SESSIONS + 1, SESSIONS + 1)

    run_with_redis(scenario)


@pytest.mark.parametrize("loss", ["emptied", "emptied in place", "replica behind"])
def test_lost_sessions_are_written_once_in_the_fleet(loss):
    async def scenario(network, start):
        routers = await fleet_with_sessions(start)
        for _ in range(4):
            network.replicate()
        bind(routers[1], range(SESSIONS, SESSIONS + 50))
        await asyncio.sleep(2)
        if loss == "emptied in place":
            network.redis.run("UNLINK", FleetKeys().sessions)
        else:
            network.fail_over(empty=loss == "emptied")
        bind(routers[2], [SESSIONS + 50])
        await asyncio.sleep(SETTLE_S)
        newcomer = Replica("e", start)
        await asyncio.sleep(1)
        assert (stored(network), len(newcomer.sessions)) == (SESSIONS + 51, SESSIONS + 51)

    run_with_redis(scenario)


def test_the_share_of_a_router_that_dies_is_written_by_the_others():
    async def scenario(network, start):
        routers = await fleet_with_sessions(start)
        network.redis.run("UNLINK", FleetKeys().sessions)
        await asyncio.sleep(1.5)
        routers[0].task.cancel()
        await asyncio.sleep(SETTLE_S)
        newcomer = Replica("e", start)
        await asyncio.sleep(1)
        assert len(newcomer.sessions) == SESSIONS and stored(network) < 2 * SESSIONS

    run_with_redis(scenario)


@pytest.mark.parametrize("has_peer", [True, False])
def test_a_router_knows_that_it_is_alone_only_once_it_has_listened(has_peer):
    async def scenario(network, start):
        if has_peer:
            Replica("peer", start)
        network.redis_state = "frozen"
        replicas = Replica("new", start).replicas
        answers = []
        for step in range(200):
            if step == 100:
                network.redis_state = "well"
            await asyncio.sleep(0.1)
            answers.append(replicas.is_alone)
        assert set(answers[:100]) == {None} and set(answers) == {None, not has_peer}

    run_with_redis(scenario)
