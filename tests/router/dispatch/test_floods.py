"""One sender floods and another sends a little: the dispatcher's core, on a simulated clock."""

import random
import sys
from collections import defaultdict

import pytest

from router.config.limits import QueueLimits
from router.dispatch.contract import Arrival, Ending, Facts
from router.scheduling.placer import Placer
from router.scheduling.replicas import Replicas
from router.scheduling.request import Priority, TokenizedRequest, Traits
from router.scheduling.tenants import Caller
from router.scheduling.worker_view import WorkerView
from router.tools.simulator.clock import Clock
from router.tools.simulator.routers import SimulatedRouter
from worker.protocol.errors import RequestError
from worker.protocol.hashing import TOKEN_BYTES, chain_root

TOKENS = 100
NOTICED_AFTER_S = 0.01  # so long passes between an end and the queue's next pass, and arrivals come meanwhile


class Flood:
    """One worker with KV for `slots` requests of `TOKENS`, each of which takes so long that it serves `per_s`."""

    def __init__(self, slots=10, per_s=20, routers=1, queue_size=4096):
        self.clock = Clock()
        self.waits_s = defaultdict(list)
        self.served_tokens = 0
        self.refused = defaultdict(int)
        self.open_requests = defaultdict(int)
        self._service_s = slots / per_s
        self._random = random.Random(0)
        self.routers = [self._router(number, slots, routers > 1, queue_size) for number in range(routers)]

    def send(self, name, per_s, tenant="", priority=Priority.STANDARD, tokens=TOKENS, from_s=0.0):
        def arrive():
            self.arrive(name, Traits(tenant=tenant, priority=priority), tokens)
            self.clock.after(self._random.uniform(0.5, 1.5) / per_s, arrive)

        self.clock.at(from_s, arrive)

    def run(self, seconds):
        self.clock.run(until=lambda: self.clock.now_s > seconds)
        return self

    def arrive(self, name, traits, tokens=TOKENS):
        router, arrival_s = self._random.choice(self.routers), self.clock.now_s
        request = router.dispatcher.open(Arrival("", "", arrival_s, Caller(traits.tenant, False)), arrival_s)
        self.open_requests[name] += 1

        def settle(outcome):
            self.open_requests[name] -= 1
            if isinstance(outcome, RequestError):
                self.refused[name] += 1
                request.close(Ending.of_status(outcome.status), self.clock.now_s)
                return
            self.waits_s[name].append(self.clock.now_s - arrival_s)
            outcome.prefill_done(self.clock.now_s)
            self.clock.after(self._service_s * self._random.uniform(0.8, 1.2), end, outcome)

        def end(attempt):
            self.served_tokens += tokens
            attempt.end(Facts(200), self.clock.now_s)
            request.close(Ending.of_status(200), self.clock.now_s)
            self.clock.after(NOTICED_AFTER_S, router.changed)

        prompt = self._random.randbytes(tokens * TOKEN_BYTES)
        request.next(TokenizedRequest([prompt], chain_root(), traits), settle, arrival_s)
        router.settle()

    def _router(self, number, slots, has_peers, queue_size):
        worker, placer = WorkerView("A"), Placer("cache_aware", Replicas(str(number)))
        worker.kv_cache.capacity_tokens = slots * (TOKENS + 16)
        router = SimulatedRouter(self.clock, placer, self._share if has_peers else None)
        router.views[worker.id] = worker
        router.regroup(0, "auto")
        router.dispatcher.queue.configure(QueueLimits(size=queue_size))
        return router

    def _share(self, sender, report):
        for peer in self.routers:
            if peer is not sender:
                self.clock.after(0.001, peer.apply_report, report)


TENANTS = ({"tenant": "flood"}, {"tenant": "light"})
CLASSES = ({"priority": Priority.BATCH}, {})


def check_light_sender(flood_per_s, seconds, senders, tokens=TOKENS, **fleet):
    alone, shared = Flood(**fleet), Flood(**fleet)
    for each in (alone, shared):
        each.send("flood", flood_per_s, **senders[0])
    shared.send("light", 1, tokens=tokens, from_s=2, **senders[1])
    alone.run(10)
    shared.run(seconds)
    assert max(shared.waits_s["light"]) < 3
    assert (shared.refused["light"], shared.open_requests["light"] <= 3) == (0, True)
    assert shared.served_tokens / seconds > 0.9 * alone.served_tokens / 10


@pytest.mark.parametrize("senders", [TENANTS, CLASSES], ids=["tenants", "classes"])
@pytest.mark.parametrize(("slots", "tokens"), [(10, 3 * TOKENS), (1, TOKENS)])
def test_a_light_sender_waits_little_behind_a_flood_and_goodput_is_kept(senders, slots, tokens):
    """By the end, the flood's backlog is older than the lead of a higher class."""
    seconds = 50 if senders is CLASSES else 20
    check_light_sender(40, seconds, senders, tokens, slots=slots, per_s=5 if slots == 1 else 10, queue_size=600)


@pytest.mark.slow
@pytest.mark.parametrize("senders", [TENANTS, CLASSES], ids=["tenants", "classes"])
@pytest.mark.parametrize("routers", [1, 2])
def test_a_light_sender_waits_little_at_ten_times_the_capacity_and_with_two_routers(senders, routers):
    check_light_sender(200, 70, senders, routers=routers)


def test_another_routers_overdue_backlog_does_not_hold_up_a_light_tenant():
    check_light_sender(40, 25, TENANTS, per_s=10, routers=2)


def test_two_floods_share_equally():
    flood = Flood(per_s=10, queue_size=2000)
    flood.send("large", 40, tenant="a")
    flood.send("small", 10, tenant="b")
    flood.run(15)
    assert len(flood.waits_s["small"]) == pytest.approx(len(flood.waits_s["large"]), rel=0.15)


def calls_made(action):
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("tenants", [1, 10**6])
def test_a_refusal_costs_the_same_however_long_the_queue_is(tenants):
    def refusal_calls(size):
        flood = Flood(slots=1, queue_size=size)
        for number in range(size + 1):
            flood.arrive("held", Traits(tenant=str(number % tenants)))
        calls = calls_made(lambda: flood.arrive("late", Traits(tenant="0")))
        assert flood.refused == {"late": 1}
        return calls

    assert refusal_calls(1000) < 1.2 * refusal_calls(50)


def test_a_pass_costs_the_same_however_long_the_queue_is():
    def pass_calls(size):
        flood = Flood(slots=1)
        for _ in range(size):
            flood.arrive("held", Traits())
        return calls_made(lambda: flood.routers[0].dispatcher.queue.release(1.0))

    assert pass_calls(1000) < 1.2 * pass_calls(50)
