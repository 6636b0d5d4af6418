from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import astuple

from router.scheduling.index import EvictedHashes
from router.telemetry.divergence import KEPT_BYTES, Divergences
from router.telemetry.miss_attribution import Misses, Prediction, break_down
from tests.support.placing import tokenized
from tests.support.traffic import tokens


def test_each_stretch_of_a_prompt_has_its_cause():
    entry = break_down(
        Prediction(100, predicted_tokens=32, best_tokens=48, once_cached_tokens=80, hittable_tokens=96), 100, 16
    )
    assert entry.missed_tokens == Misses(stale=16, elsewhere=16, evicted=32, new=16, partial_block=4)


@settings(derandomize=True, database=None, max_examples=300)
@given(st.lists(st.integers(0, 500), min_size=5, max_size=5), *[st.none() | st.integers(0, 600)] * 2)
def test_the_parts_add_up_whatever_the_worker_reports(counts, prompt_tokens, cached_tokens):
    entry = break_down(Prediction(max(counts), *counts[1:]), prompt_tokens, cached_tokens)
    parts = [entry.cached_tokens, *astuple(entry.missed_tokens)]
    assert sum(parts) == entry.prompt_tokens and min(parts) >= 0


def test_the_eviction_history_is_bounded_and_keeps_the_latest():
    history = EvictedHashes()
    for block_hash in range(10_000):
        history.add([block_hash], fleet_blocks=100)
    assert 300 <= len(history) <= 600 and 9700 in history


def test_a_counter_early_in_a_long_prompt_is_found_and_priced():
    divergences = Divergences()
    for count in range(50):
        prompt = tokens(0, 20) + tokens(count + 1, 1 + count % 3) + tokens("rest", 1000)
        divergences.record(tokenized(prompt), 16, 16 if count else 0)
    [unstable] = divergences.unstable()
    assert (unstable.position, unstable.prompts) == (20, 49)
    assert 950 * 49 <= unstable.lost_tokens <= 1000 * 49


def test_unrelated_prompts_are_not_unstable_and_take_bounded_memory():
    divergences = Divergences()
    for seed in range(150):
        divergences.record(tokenized(tokens(seed, 64) + [seed] * 40_000), 16, 0)
    assert divergences.unstable() == []
    assert sum(len(prompt) for prompts in divergences._recent.values() for prompt in prompts) <= KEPT_BYTES
