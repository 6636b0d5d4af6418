"""The hold queue, through real sockets."""

import asyncio

import pytest

from router.scheduling.queue import QueueLimits
from tests.support.fed_stand_in import FedStandIn, hold_streams
from tests.support.stand_in import live_router, until
from tests.support.traffic import tokens


@pytest.fixture
def full(enter, renderer):
    """A router whose one worker has room for one request, and is serving one."""

    async def start(**limits):
        worker = await enter(FedStandIn(capacity_tokens=1024))
        gate = hold_streams(worker)
        router = await enter(live_router([worker], renderer, queue=QueueLimits(**limits)))
        router.running = send(router, "running")
        await until(lambda: worker.open_requests)
        return router, worker, gate

    return start


def send(router, name, **headers):
    body = {"prompt": tokens(name, 800), "stream": True}
    return asyncio.create_task(router.post(body, headers={"x-request-id": name, **headers}))


async def held(router, count):
    await until(lambda: len(router.app.dispatcher.core.queue) == count)


async def test_held_requests_go_by_class_once_there_is_room(full):
    router, worker, gate = await full()
    sent = [send(router, name, **{"X-Warmroute-Priority": name}) for name in ("batch", "Standard", "interactive")]
    await held(router, 3)
    assert "warmroute_queue_length 3.0" in await router.admin("/metrics")
    gate.set()
    assert [reply.status for reply in await asyncio.gather(router.running, *sent)] == [200] * 4
    order = [request.headers["x-request-id"] for request, _ in worker.received]
    assert order == ["running", "interactive", "Standard", "batch"]
    assert (await router.admin("/requests/batch"))["held_s"] > 0


@pytest.mark.parametrize(("limits", "status"), [({"size": 0}, 429), ({"wait_s": 0.1}, 503)])
async def test_past_a_limit_the_client_is_told_when_to_return(full, limits, status):
    router, worker, gate = await full(**limits)
    reply = await send(router, "refused")
    assert (reply.status, reply.headers["Retry-After"], len(worker.received)) == (status, "5", 1)
    gate.set()
    await router.running


async def test_a_client_that_leaves_the_queue_reaches_no_worker(full):
    router, worker, gate = await full()
    leaving = send(router, "leaving")
    await held(router, 1)
    leaving.cancel()
    await held(router, 0)
    gate.set()
    await router.running
    assert (len(worker.received), await router.in_flight()) == (1, 0)


async def test_an_unknown_priority_is_refused(fleet):
    router, _ = await fleet()
    reply = await send(router, "odd", **{"x-warmroute-priority": "vip"})
    assert (reply.status, b"interactive, standard or batch" in reply.data) == (400, True)
