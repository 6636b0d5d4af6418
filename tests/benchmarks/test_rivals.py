"""The rival rules, and through them what a user's policy can see and switch off."""

from array import array

import pytest

from benchmarks.rivals import RIVALS, LMetric
from router.tools.simulator.simulation import Scenario, Simulation
from router.tools.simulator.trace import Trace, TraceRequest


def trace_of(*requests):
    """Each is an arrival, its blocks of 512 tokens, and its output."""
    made = [TraceRequest(at_s, 512 * len(ids) + 1, output, array("I", ids)) for at_s, ids, output in requests]
    return Trace(512, made)


def simulate(policy, trace, **settings):
    simulation = Simulation(trace, Scenario(**settings), f"{policy.__module__}:{policy.__name__}").run()
    assert not simulation.routers[0].placer.policies.faults
    return sorted(simulation.served, key=lambda each: each.arrival_s)


class Watching(LMetric):
    seen = None

    def choose(self, request, candidates):
        [only] = candidates
        self.seen.append((only.pending_tokens, only.active_tokens, only.waiting, only.kv_usage))
        return only


class Holding(Watching):
    holds = True


@pytest.fixture
def seen(monkeypatch):
    monkeypatch.setattr(Watching, "seen", [])
    return Watching.seen


def test_a_policy_sees_the_prefill_and_kv_of_a_worker(seen):
    trace = trace_of((0, range(40), 900), (0.01, range(50), 900), (0.02, range(100, 190), 1), (3, range(1), 1))
    simulate(Watching, trace, workers=1, cache_tokens=100 * 512)
    pending, active, waiting, usage = zip(*seen, strict=True)
    assert pending == (0, 40 * 512 + 1, 50 * 512 + 2, 90 * 512 + 1)
    assert [tokens // 512 for tokens in active] == [40, 51, 141, 142]
    assert (waiting[0], usage[0]) == (0, 0)
    assert (waiting[-1], usage[-1]) == (1, pytest.approx(0.54))


def test_a_policy_that_does_not_hold_is_asked_once_for_each_request(seen):
    trace = trace_of(*((0, range(90 * n, 90 * n + 90), 100) for n in range(4)))
    simulate(Watching, trace, workers=1, cache_tokens=100 * 512)
    assert len(seen) == 4
    simulate(Holding, trace, workers=1, cache_tokens=100 * 512)
    assert len(seen) > 8


@pytest.mark.parametrize("rule", RIVALS)
def test_each_rival_spreads_new_prompts_and_follows_a_conversation(rule):
    first_turns = [(0.2 * n, range(100 * n, 100 * n + 40), 2000) for n in range(4)]
    second_turns = [(100 + 2 * n, range(100 * n, 100 * n + 42), 1) for n in range(4)]
    served = simulate(RIVALS[rule], trace_of(*first_turns, *second_turns), workers=4, report_interval_s=0.05)
    workers = [each.worker_id for each in served]
    assert len(set(workers)) == 4
    assert workers[:4] == workers[4:]
