import pytest

from router.config.schema import RolloutSpec
from router.replication.revisions import Progress
from router.rollout.gates import judge
from router.scheduling.canary import CanaryMetrics, PoolReadiness, total

READY = PoolReadiness(ready=2, wanted=2, bearable_percent=100, old_ready=2)


def metrics(first=0, returning=0, errors=0, slowdown=1, returning_hit=900):
    counted = CanaryMetrics()
    for _ in range(first):
        counted.count("first", 1.0 * slowdown, 1000, 100)
    for _ in range(returning):
        counted.count("returning", 0.1 * slowdown, 1000, returning_hit)
    for _ in range(errors):
        counted.count_error()
    return counted


def verdict(new, old=None, now=61, step=1, readiness=READY):
    found = judge(RolloutSpec(), Progress(step, 0), readiness, new, old or metrics(20, 200), now)
    return f"{found.action}: {found.message}"


@pytest.mark.parametrize(
    ("new", "now", "expected"),
    [
        (metrics(first=30, returning=2), 61, "advance"),  # slower and colder than the old pool, and only by its mix
        (metrics(10, 20), 30, "wait: watching"),
        (metrics(5, 5), 600, "wait: waiting for traffic: 10 of 20"),
        (metrics(1, errors=18), 61, "wait: waiting for traffic"),
        (metrics(errors=4), 61, "wait: waiting for traffic"),
        (metrics(errors=5), 1, "roll_back: the gate error_rate"),
        (total([metrics(10, 20), CanaryMetrics(overdue=9)]), 61, "wait: 9 streams on the new pools are long overdue"),
        (metrics(10, 20, errors=1), 30, "wait"),
        (metrics(10, 20, errors=1), 61, "roll_back: the gate error_rate"),
        (metrics(10, 20, errors=3), 1, "roll_back: the gate error_rate"),
        (metrics(10, 20, slowdown=2), 61, "roll_back: the gate ttft_ratio"),
        (metrics(10, 20, returning_hit=0), 61, "roll_back: the gate hit_rate_drop"),
        (CanaryMetrics(faults=["its warm-up failed"]), 1, "roll_back: its warm-up failed"),
    ],
)
def test_gates(new, now, expected):
    assert verdict(new, now=now).startswith(expected)


def test_errors_that_the_old_pool_has_too_are_not_the_new_ones_fault():
    assert verdict(metrics(10, 20, errors=3), metrics(20, 70, errors=10)).startswith("advance")


def test_routers_pool_their_samples():
    assert verdict(total([metrics(5, 5), metrics(5, 5)])).startswith("advance")


def test_a_step_needs_the_workers_to_carry_it():
    few = PoolReadiness(ready=1, wanted=4, bearable_percent=25, old_ready=4)
    assert verdict(CanaryMetrics(), step=0, readiness=few).startswith("advance")
    assert verdict(metrics(10, 20), readiness=few) == "wait: 1 of 4 new workers are ready, too few for 50%"
    assert verdict(metrics(10, 20), readiness=few, now=1000).startswith("roll_back: after 900 s")


@pytest.mark.parametrize("step", [0, 1])
@pytest.mark.parametrize(
    ("new", "absent_s", "expected"),
    [
        (metrics(errors=50), 60, "roll_back"),
        (CanaryMetrics(faults=["it is down"]), 60, "roll_back"),
        (metrics(errors=2), 60, "wait: the old pools have no ready worker, and 2 requests failed"),
        (metrics(5), 60, "finish"),
    ],
)
def test_without_old_workers_faults_come_first(step, new, absent_s, expected):
    assert verdict(new, now=1, step=step, readiness=PoolReadiness(2, 2, 100, 0, absent_s)).startswith(expected)


def test_an_instant_without_old_workers_skips_no_step():
    assert verdict(metrics(5), now=1, readiness=PoolReadiness(2, 2, 100, 0, 0.5)).startswith("wait: watching")


def test_a_step_waits_for_a_baseline_while_the_old_pools_still_get_requests():
    assert verdict(metrics(30), metrics(2)).startswith("wait: waiting for traffic: the old pools")
    assert verdict(metrics(30), metrics(2), step=len(RolloutSpec().steps)).startswith("advance")


def test_failing_old_pools_excuse_no_new_pool_that_has_served_nothing():
    assert verdict(metrics(errors=30), metrics(errors=30)) == "wait: the new pools have yet to serve a request"
