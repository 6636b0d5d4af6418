from array import array

import pytest

from router.config.policy_names import OUR_POLICIES
from router.tools.simulator.engine import Timing
from router.tools.simulator.simulation import Scenario, Simulation
from router.tools.simulator.trace import Trace, TraceRequest, shrink
from router.tools.simulator.workloads import generate

ENGINES = ["stock", "warmroute"]
CHAT = shrink(generate("chat", 200, load=0.1), 32)
FLEET = {"workers": 3, "cache_tokens": 4096, "timing": Timing().at_rates(600, 20), "speed": 4}


def run(policy="cache_aware", trace=CHAT, **settings):
    return Simulation(trace, Scenario(**FLEET | settings), policy).run().result()


def trace_of(*requests, output_tokens=1):
    """Each is an arrival and its blocks, and has one token more than they hold."""
    made = [TraceRequest(at_s, 16 * len(blocks) + 1, output_tokens, array("I", blocks)) for at_s, blocks in requests]
    return Trace(16, made)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("policy", OUR_POLICIES)
def test_every_request_completes_and_every_token_is_accounted_for(policy, engine):
    result = run(policy, engine=engine)
    document = result.document()
    assert (document["completed"], document["failed"]) == (200, 0)
    assert all(0 < each.ttft_s <= each.latency_s for each in result.served)
    prompt_tokens = sum(each.prompt_tokens for each in CHAT.requests)
    assert document["cached_tokens"] + sum(document["missed_tokens"].values()) == prompt_tokens


@pytest.mark.parametrize("engine", ENGINES)
def test_a_run_follows_from_its_seed(engine):
    first, again, other = (run("least_load", engine=engine, routers=2, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("engine", ENGINES)
def test_a_lone_request_runs_at_the_given_rates(engine):
    trace = trace_of((0, range(75)), (400, range(75)), output_tokens=41)
    cold, warm = run(trace=trace, engine=engine).served
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 1200)
    assert cold.ttft_s == pytest.approx(1200 / 600, rel=0.1)
    assert warm.ttft_s == pytest.approx(1 / 20, rel=0.1)
    assert warm.latency_s - warm.ttft_s == pytest.approx(40 / 20, rel=0.05)


def test_the_default_beats_policies_that_ignore_the_cache():
    ours = run().document()
    for policy in ("round_robin", "least_load"):
        theirs = run(policy).document()
        assert ours["hit_rate"] > theirs["hit_rate"] + 0.1
        assert ours["ttft_mean_s"] < theirs["ttft_mean_s"]


@pytest.mark.parametrize("engine", ENGINES)
def test_workers_serve_only_between_joining_and_leaving(engine):
    result = run("round_robin", engine=engine, routers=2, resizes=((20, 2), (50, -4)))
    assert len(result.served) == 200
    spans_s = {
        "worker-0": (0, 1e9),
        "worker-1": (0, 50),
        "worker-2": (0, 50),
        "worker-3": (20, 50),
        "worker-4": (20, 50),
    }
    assert {each.worker_id for each in result.served} == set(spans_s)
    assert all(spans_s[each.worker_id][0] <= each.arrival_s <= spans_s[each.worker_id][1] for each in result.served)


def test_held_requests_outlive_the_worker_that_they_waited_for():
    assert len(run(speed=40, resizes=((3, -2),)).served) == 200


@pytest.mark.parametrize("settings", [{"routers": 4}, {"feed_delay_s": 0.1}])
def test_several_routers_or_a_late_feed_keep_most_hits(settings):
    result = run(**settings)
    assert len(result.served) == 200
    assert result.document()["hit_rate"] > 0.8 * run().document()["hit_rate"]


def test_a_router_learns_of_evictions_only_from_the_feed():
    trace = trace_of((0, range(200)), (40, range(200, 450)), (80, range(200)))
    timely, late = (run(trace=trace, workers=1, feed_delay_s=delay_s).missed_tokens for delay_s in (0, 15))
    assert timely.stale == 0 < late.stale


def test_a_slow_worker_gets_less():
    shares = run(slowdowns=(5,)).requests_by_worker()
    assert shares.pop("worker-0") < min(shares.values())


def test_a_host_tier_keeps_what_the_device_evicts():
    trace = trace_of((0, range(200)), (40, range(200, 450)), (80, range(200)))
    plain, tiered = (run(trace=trace, workers=1, engine="warmroute", host_cache_tokens=n) for n in (0, 16_000))
    assert plain.served[-1].cached_tokens < tiered.served[-1].cached_tokens == 3200


def test_a_request_too_large_for_its_workers_own_cache_is_counted_as_failed():
    trace = trace_of((0, range(100)), (1, range(100, 200)))
    result = run("round_robin", trace, workers=2, engine="warmroute", own_cache_tokens=(800,))
    assert (result.failures, result.requests_by_worker()) == (
        {"too_large_for_cache": 1},
        {"worker-0": 0, "worker-1": 1},
    )
