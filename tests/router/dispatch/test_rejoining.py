"""A worker that leaves the fleet and joins again is the same worker to a request that has tried it."""

from router.dispatch.contract import Arrival, Facts
from router.scheduling.placer import Placer
from router.scheduling.worker_view import WorkerView
from router.tools.simulator.clock import Clock
from router.tools.simulator.routers import SimulatedRouter
from tests.support.placing import tokenized
from worker.protocol.errors import RequestError


def test_a_request_is_not_sent_to_it_twice():
    router, outcomes = SimulatedRouter(Clock(), Placer("cache_aware"), None), []
    request = router.dispatcher.open(Arrival("", "", 0.0), 0.0)

    def join_and_ask():
        router.views["A"] = WorkerView("A")
        router.regroup(0, "auto")
        request.next(tokenized([1, 2, 3]), outcomes.append, 0.0)

    join_and_ask()
    outcomes[0].end(Facts(502), 0.0)
    join_and_ask()
    assert isinstance(outcomes[1], RequestError) and outcomes[1].code == "worker_failed"
