"""What the default policy does to a whole fleet over time, on the simulator."""

from array import array
from collections import Counter
from statistics import fmean

import pytest

from router.tools.simulator.engine import Timing
from router.tools.simulator.results import figures, hit_rate
from router.tools.simulator.simulation import Scenario, Simulation
from router.tools.simulator.trace import Trace, TraceRequest
from router.tools.simulator.workloads import generate

NEVER_S = 1e9


def run(trace, policy="cache_aware", **scenario):
    served = Simulation(trace, Scenario(**scenario), policy).run().served
    assert len(served) == len(trace.requests)
    return served


def mean_ttft_s(served):
    return fmean(each.ttft_s for each in served)


def one_system_prompt(policy, system_blocks):
    """One request warms a worker. Then 200 follow, 64 at a time, each with a tail of its own."""

    def request(number):
        blocks = array("I", [*range(system_blocks), *range(1000 + 4 * number, 1004 + 4 * number)])
        return TraceRequest(0 if not number else 10 if number <= 64 else NEVER_S, 64 * len(blocks) + 9, 100, blocks)

    simulation = Simulation(Trace(64, [request(number) for number in range(201)]), Scenario(workers=4), policy)
    unsent, peaks = list(range(200, 64, -1)), Counter()

    def on_end():
        for view in simulation.routers[0].placer.workers:
            peaks[view.id] = max(peaks[view.id], view.in_flight)
        if unsent and simulation.clock.now_s > 10:
            simulation._arrive(unsent.pop())

    return simulation.run(on_end).served[1:], peaks


@pytest.mark.parametrize("system_blocks", [8, 32, 128])
def test_one_hot_system_prompt_spreads_over_the_fleet(system_blocks):
    served, peaks = one_system_prompt("cache_aware", system_blocks)
    baseline, _ = one_system_prompt("least_load", system_blocks)
    assert len({each.worker_id for each in served}) == 4 and max(peaks.values()) <= 2 * 64 / 4
    assert figures(served, 200)["ttft_p99_s"] <= 1.05 * figures(baseline, 200)["ttft_p99_s"]
    assert max(each.latency_s for each in served) <= 1.1 * max(each.latency_s for each in baseline)


def test_a_new_worker_fills_within_a_minute_without_being_flooded():
    trace = generate("chat", 700)
    served = run(trace, workers=3, speed=0.4, resizes=((200.0, 1),))

    def during(start_s, end_s):
        return [each for each in served if start_s <= each.arrival_s < end_s]

    def share(requests):
        return fmean(each.worker_id == "worker-3" for each in requests)

    assert share(during(200, 215)) < 0.7 and 0.17 < share(during(260, 400)) < 0.35
    assert mean_ttft_s(during(200, 260)) <= mean_ttft_s(during(140, 200))
    assert hit_rate(during(200, 260)) > 0.85 * hit_rate(during(140, 200))


def test_a_slower_worker_gets_a_smaller_share():
    served = run(generate("no_reuse", 500), workers=3, speed=0.2, slowdowns=(3.0,))
    tokens = Counter()
    for each in served[100:]:
        tokens[each.worker_id] += each.prompt_tokens
    assert tokens["worker-0"] < 0.5 * min(tokens["worker-1"], tokens["worker-2"])


def test_without_reuse_it_is_no_worse_than_least_load():
    trace = generate("no_reuse", 600)
    assert mean_ttft_s(run(trace)) <= mean_ttft_s(run(trace, "least_load"))


@pytest.mark.parametrize("handicap", [{"routers": 4}, {"feed_delay_s": 0.1}])
def test_replicas_and_a_late_feed_cost_little(handicap):
    trace = generate("chat", 800)
    assert mean_ttft_s(run(trace, **handicap)) <= 1.15 * mean_ttft_s(run(trace))


def batch(output_tokens):
    """A few requests one at a time, as a benchmark's warm-up sends them, and then 600 at once."""
    arrivals_s = [60.0 * min(number, 8) for number in range(608)]
    blocks = (array("I", range(12 * number, 12 * number + 12)) for number in range(608))
    return Trace(
        64, [TraceRequest(at_s, 800, output_tokens, own) for at_s, own in zip(arrivals_s, blocks, strict=True)]
    )


@pytest.mark.parametrize("streamed", [True, False], ids=["streamed", "whole"])
@pytest.mark.parametrize(
    "timing",
    [Timing(), Timing().at_rates(300_000, 500), Timing().at_rates(8000, 30), Timing().reshaped(10, 0.1, 1)],
    ids=["default", "fast", "slow", "other ratios"],
)
def test_a_batch_with_replies_of_one_length_ends_as_soon_as_under_least_load(streamed, timing):
    def last_end_s(policy):
        served = run(batch(200), policy, workers=2, cache_tokens=131_072, streamed=streamed, timing=timing)
        return max(each.latency_s for each in served)

    assert 0.95 * last_end_s("cache_aware") <= last_end_s("least_load")


def test_with_whole_replies_the_engines_counters_show_a_slower_worker():
    simulation = Simulation(
        generate("no_reuse", 300), Scenario(workers=3, speed=0.1, slowdowns=(3.0,), streamed=False), "cache_aware"
    )
    slow, *others = simulation.run().routers[0].placer.workers
    assert all(slow.token_s > 1.5 * other.token_s for other in others)


@pytest.mark.parametrize("workers", [24, 64])
def test_a_burst_on_one_hot_prefix_spreads_over_a_large_idle_fleet(workers):
    def request(number):
        blocks = array("I", [*range(128), *range(1000 + 4 * number, 1004 + 4 * number)])
        return TraceRequest(30 + number / 1000 if number else 0, 64 * len(blocks) + 9, 200, blocks)

    trace = Trace(64, [request(number) for number in range(workers + 1)])
    served, baseline = (run(trace, policy, workers=workers)[1:] for policy in ("cache_aware", "least_load"))
    assert len({each.worker_id for each in served}) >= 0.75 * workers
    assert mean_ttft_s(served) <= mean_ttft_s(baseline)
    assert fmean(each.latency_s for each in served) <= 1.03 * fmean(each.latency_s for each in baseline)
