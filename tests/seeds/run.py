"""Runs the seeded simulation: `python -m tests.seeds.run SEED` with its events, or `FIRST:END` on every core."""

import multiprocessing
import sys
import traceback
from collections import Counter

from tests.seeds.world import World


def run_seed(seed):
    """The world after its run, and what went wrong in it."""
    world = World(seed)
    try:
        world.run()
    except Exception:
        return world, f"{traceback.format_exc()}seed {seed} failed; replay it with: make test-seeds SEEDS={seed}"
    return world, None


def _outcome(seed):
    world, failure = run_seed(seed)
    return world.network.counts, failure


def main(seeds):
    if seeds.isdigit():
        world, failure = run_seed(int(seeds))
        print(*world.events, failure or "passed", sep="\n")
        return bool(failure)
    numbers = range(*map(int, seeds.split(":")))
    totals = Counter()
    failures = 0
    with multiprocessing.Pool() as pool:
        for counts, failure in pool.imap(_outcome, numbers, 10):
            totals += counts
            if failure:
                failures += 1
                print(failure, flush=True)
    print(f"{len(numbers)} seeds, {failures} failed; simulated: {dict(sorted(totals.items()))}")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
