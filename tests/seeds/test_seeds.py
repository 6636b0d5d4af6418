"""The seeded simulation. `make test-seeds` runs 10,000 seeds."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

from router.dispatch import attempt, verdicts
from router.dispatch.outcomes import Outcome
from router.scheduling.index import BlockIndex
from tests.seeds.clients import OUTCOMES
from tests.seeds.network import MISHAPS
from tests.seeds.run import run_seed
from tests.seeds.world import FAULTS, ORDERS


def test_everything_heals_after_any_storm():
    totals = Counter()
    for seed in range(200):
        world, failure = run_seed(seed)
        assert not failure, failure
        totals += world.network.counts
    assert all(totals[each] for each in (*MISHAPS, *FAULTS, *ORDERS, *OUTCOMES, "complete", "rolled_back"))


def test_a_seed_replays_in_another_process():
    command = [sys.executable, "-m", "tests.seeds.run", "7"]
    replay = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2], timeout=60)
    assert replay.stdout.splitlines() == [*run_seed(7)[0].events, "passed"]


def test_it_notices_an_index_that_skips_a_gap(monkeypatch):
    apply = BlockIndex.apply

    def careless(index, change):
        index.seq = max(index.seq, change.seq - 1)
        return apply(index, change)

    monkeypatch.setattr(BlockIndex, "apply", careless)
    assert any("the index of" in (run_seed(seed)[1] or "") for seed in range(200))


def test_it_notices_a_router_that_believes_every_reply(monkeypatch):
    monkeypatch.setattr(attempt, "outcome_of", lambda *_: Outcome.SERVED)
    monkeypatch.setattr(attempt.Attempt, "prefill_done", attempt.Attempt.output)
    assert any("a broken pool was promoted" in (run_seed(seed)[1] or "") for seed in range(200))


def test_it_notices_an_attempt_that_is_never_judged(monkeypatch):
    monkeypatch.setattr(verdicts.Verdicts, "judge_request", lambda *_: None)
    assert any("never judged" in (run_seed(seed)[1] or "") for seed in range(200))
