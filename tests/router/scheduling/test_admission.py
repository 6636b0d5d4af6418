"""Closed-loop agents that outgrow the caches, through the dispatcher on the simulator's clock."""

import random
from array import array
from statistics import fmean

import pytest
from msgspec.structs import replace

from router.config.limits import QueueLimits
from router.dispatch.contract import Arrival, Ending
from router.scheduling.replicas import Report
from router.scheduling.request import Priority, TokenizedRequest, Traits
from router.tools.simulator.engine import Timing
from router.tools.simulator.results import hit_rate
from router.tools.simulator.simulation import Scenario, Simulation
from router.tools.simulator.trace import Trace, TraceRequest
from router.tools.simulator.workloads import generate
from worker.protocol.hashing import TOKEN_BYTES, chain_root

BLOCK, FIRST_BLOCKS = 16, 40
FLEET = Scenario(workers=2, cache_tokens=4096, timing=Timing().at_rates(1000, 30))  # four or five agents on each


def agents(count, turns=12, pause_s=0.2):
    def turn(agent, number):
        blocks = array("I", range(1000 * agent, 1000 * agent + FIRST_BLOCKS + number))
        return TraceRequest(0.0, BLOCK * len(blocks) + 9, 4, blocks, agent, pause_s if number else None)

    return Trace(BLOCK, [turn(agent, number) for agent in range(count) for number in range(turns)])


class Agents(Simulation):
    """`traits_of` gives the further traits of each agent's requests."""

    def __init__(self, trace, traits_of=lambda agent: {}, max_pause_s=200, policy="cache_aware", **scenario):
        super().__init__(trace, replace(FLEET, **scenario), policy)
        self._traits_of = traits_of
        for router in self.routers:
            router.dispatcher.queue.configure(QueueLimits(max_pause_s=max_pause_s))

    def _tokenized(self, request, index):
        tokenized = super()._tokenized(request, index)
        tokenized.set_traits(replace(tokenized.traits, **self._traits_of(request.session)))
        return tokenized

    def run(self):
        super().run()
        assert not self.failures
        assert not any(len(router.dispatcher.queue) for router in self.routers)
        assert not any(router.placer.replicas.paused[router.placer.replicas.id] for router in self.routers)
        return self

    @property
    def pauses(self):
        return sum(router.dispatcher.queue.admission.pauses for router in self.routers)

    @property
    def makespan_s(self):
        return max(each.end_s for each in self.served)

    def of(self, chosen):
        return [each for each in self.served if each.session in chosen]

    def probe(self, at_s, prompt, leave_after_s=None, router=0, **traits):
        """One more request. The list that it returns gains the time at which that was sent to a worker."""
        sent_s, replica = [], self.routers[router]

        def arrive():
            request = replica.dispatcher.open(Arrival("", "", at_s), at_s)

            def leave():
                request.close(Ending("cancelled", None), self.clock.now_s)
                replica.changed()

            def settle(_):
                sent_s.append(self.clock.now_s)
                self.clock.after(0, leave)

            request.next(TokenizedRequest([prompt], chain_root(), Traits(**traits)), settle, at_s)
            replica.settle()
            if leave_after_s and not sent_s:
                self.clock.after(leave_after_s, lambda: sent_s or leave())

        self.clock.at(at_s, arrive)
        return sent_s


LARGE_PROMPT = random.Random(0).randbytes(3000 * TOKEN_BYTES)  # fits only on a worker that has no conversation


@pytest.fixture(scope="module")
def thrashing():
    return Agents(agents(20), max_pause_s=0).run()


@pytest.mark.parametrize(
    "variation",
    [{}, {"streamed": False}, {"routers": 3}, {"feed_delay_s": 0.1}, {"engine": "warmroute", "eviction": "lru"}],
    ids=["plain", "whole replies", "replicas", "a late feed", "our engine"],
)
def test_agents_that_take_turns_hit_and_finish_sooner(thrashing, variation):
    admitted = Agents(agents(20), **variation).run()
    assert (thrashing.pauses, admitted.pauses > 0) == (0, True)
    assert hit_rate(admitted.served) > max(0.7, hit_rate(thrashing.served) + 0.2)
    assert admitted.makespan_s < 0.7 * thrashing.makespan_s


def test_agents_with_named_sessions_gain_as_much(thrashing):
    named = Agents(agents(20), lambda agent: {"session": agent + 1}).run()
    assert named.makespan_s < 0.7 * thrashing.makespan_s


@pytest.mark.parametrize(
    ("trace", "scenario"),
    [
        (agents(6), {}),
        (agents(20, pause_s=60), {}),
        (generate("chat", 400), {"cache_tokens": 100_000, "timing": Timing(), "workers": 4, "speed": 0.5}),
    ],
    ids=["all fits", "slow returns", "chats"],
)
def test_without_thrash_among_quick_returns_nothing_changes(trace, scenario):
    assert Agents(trace, **scenario).run().served == Agents(trace, max_pause_s=0, **scenario).run().served


def test_a_baseline_policy_pauses_nobody():
    assert Agents(agents(20), policy="least_load").run().pauses == 0


def test_nobody_waits_much_beyond_the_longest_pause():
    def longest_wait_s(max_pause_s):
        return max(each.ttft_s for each in Agents(agents(20, turns=100), max_pause_s=max_pause_s).run().served)

    assert longest_wait_s(20) < 20 + 12 < longest_wait_s(200)


def test_an_interactive_request_is_never_paused():
    fleet = Agents(agents(20, turns=40))
    standard = fleet.probe(25, LARGE_PROMPT[4:], leave_after_s=15)
    interactive = fleet.probe(25, LARGE_PROMPT, priority=Priority.INTERACTIVE)
    fleet.run()
    assert (interactive[0] < 30, standard) == (True, [])


def test_a_higher_class_is_resumed_first():
    fleet = Agents(agents(24, turns=20), lambda agent: {"priority": Priority.BATCH} if agent < 16 else {}).run()
    ends_s = {each.session: each.end_s for each in fleet.served}
    assert max(ends_s[agent] for agent in range(16, 24)) < fmean(ends_s[agent] for agent in range(16))


def test_a_light_tenant_is_not_paused_behind_a_heavy_one():
    heavy, light = range(22), range(22, 24)
    fleet = Agents(agents(24, turns=40), lambda agent: {"tenant": "light" if agent in light else "heavy"}).run()
    assert 3 * max(each.ttft_s for each in fleet.of(light)) < max(each.ttft_s for each in fleet.of(heavy))


@pytest.mark.parametrize("retried_on", [0, 1], ids=["the same router", "another"])
def test_a_client_that_gives_up_and_retries_keeps_its_place(retried_on):
    fleet = Agents(agents(20, turns=100), max_pause_s=30, routers=2)
    first = fleet.probe(40, LARGE_PROMPT, leave_after_s=20)
    retry = fleet.probe(61, LARGE_PROMPT, router=retried_on)
    fleet.run()
    assert not first
    assert 40 + 30 <= retry[0] < 61 + 30


def test_a_paused_client_that_leaves_costs_the_others_nothing():
    undisturbed = Agents(agents(20, turns=40)).run()
    fleet = Agents(agents(20, turns=40))
    sent = fleet.probe(25, LARGE_PROMPT, leave_after_s=3)
    fleet.run()
    assert (sent, fleet.pauses > 0) == ([], True)
    assert fleet.makespan_s == pytest.approx(undisturbed.makespan_s, rel=0.03)


def test_a_router_that_cannot_hear_its_peers_pauses_nobody():
    fleet = Agents(agents(20))
    fleet.routers[0].placer.replicas.note_not_listening()
    assert fleet.run().pauses == 0


def test_nor_does_one_beside_a_release_without_admission():
    fleet = Agents(agents(20))
    fleet.routers[0].placer.replicas.apply(Report("older", {}, complete=True), 0.0)
    assert fleet.run().pauses == 0


def test_paused_conversations_go_to_a_worker_that_joins():
    grown = Agents(agents(20, turns=40), resizes=((25.0, 3),)).run()
    late = [each for each in grown.served if each.arrival_s < 25 < each.arrival_s + each.ttft_s]
    assert len(late) > 5
    assert max(each.arrival_s + each.ttft_s for each in late) < 25 + 5
