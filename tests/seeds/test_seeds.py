"""The seeded simulation. `make test-seeds` runs 10,000 seeds."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

from router.scheduling.index import BlockIndex
from tests.seeds.network import MISHAPS
from tests.seeds.run import run_seed
from tests.seeds.world import FAULTS, ORDERS


def test_everything_heals_after_any_storm():
    totals = Counter()
    for seed in range(200):
        world, failure = run_seed(seed)
        assert not failure, failure
        totals += world.network.counts
    assert all(totals[each] for each in (*MISHAPS, *FAULTS, *ORDERS, "served", "complete", "rolled_back"))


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
