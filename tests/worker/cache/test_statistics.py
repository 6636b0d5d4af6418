import random

import pytest

from tests.support.stepper import Stepper
from tests.support.traffic import tokens

CHAT_TOKENS, FITS_20_CHATS = 41, 201


def run(seeds, blocks=FITS_20_CHATS, eviction="lru"):
    stepper = Stepper(blocks, eviction=eviction)
    for seed in seeds:
        stepper.run(tokens(seed, CHAT_TOKENS))
    return stepper


def test_only_evicting_what_returns_is_thrash():
    few, many, unique = (run(seeds).stats() for seeds in (list(range(10)) * 4, list(range(30)) * 4, range(120)))
    assert (few.evicted_blocks, few.thrash_tokens, few.thrashing) == (0, 0, False)
    assert many.thrash_tokens == 90 * 40 and many.thrashing
    assert unique.evicted_blocks > 900 and (unique.thrash_tokens, unique.thrashing) == (0, False)


def test_the_warning_ends_with_the_thrash():
    stepper = run(list(range(30)) * 3)
    assert stepper.stats().thrashing
    stepper.now_s = 301
    assert not stepper.stats().thrashing
    assert not run([*list(range(30)) * 3, *range(100, 150)]).stats().thrashing


def test_a_reset_is_not_thrash():
    stepper = run(range(5))
    stepper.pool.reset()
    stepper.run(tokens(0, CHAT_TOKENS))
    assert (stepper.stats().thrash_tokens, stepper.stats().evicted_blocks) == (0, 0)


def test_the_history_is_bounded():
    assert len(run(range(300)).pool.history) == 3 * FITS_20_CHATS


@pytest.mark.parametrize(("eviction", "error"), [("lru", 0.02), ("adaptive", 0.06)])
@pytest.mark.parametrize("multiple", [1.5, 2, 4])
def test_the_estimate_matches_a_run_at_that_size(multiple, eviction, error):
    seeds = random.Random(0).choices(range(150), weights=[1 / (rank + 10) for rank in range(150)], k=600)
    small, large = (run(seeds, round(size * FITS_20_CHATS), eviction).stats() for size in (1, multiple))
    assert large.hit_rate > small.hit_rate + 0.05
    assert small.estimated_hit_rate[f"{multiple:g}x"] == pytest.approx(large.hit_rate, abs=error)
