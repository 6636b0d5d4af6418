"""What the adaptive rule learns. The pool is driven directly, with one token to a block."""

import itertools
import random

import pytest

from worker.cache.blocks import TokenChain
from worker.cache.pool import BlockPool
from worker.cache.reuse_rates import AGE_EDGES

CACHE_BLOCKS, CHAT_BLOCKS = 200, 5


def serve(pool, prompt):
    chain = TokenChain(prompt, 1)
    matched = pool.match(chain, len(prompt))
    table = pool.acquire(matched, len(prompt), 0)
    pool.prepare(table, len(prompt))
    pool.store(table, chain, len(prompt), 0)
    pool.release(table, len(prompt), 0)
    pool.copies.take_due()
    return len(matched)


def hit_rate(prompts, eviction, host_blocks=0):
    pool = BlockPool(1, CACHE_BLOCKS - host_blocks, host_blocks, eviction)
    return sum(serve(pool, prompt) for prompt in prompts) / sum(map(len, prompts))


def chats(count, chances, pause, first=0):
    """One starts in each unit of time. `chances` are those of a second turn, a third and so on."""
    rng, turns = random.Random(0), []
    for number in range(first, first + count):
        time, prompt = number, [number] * CHAT_BLOCKS
        turns.append((time, prompt))
        for _ in itertools.takewhile(lambda chance: rng.random() < chance, chances):
            time, prompt = time + pause * rng.uniform(0.5, 1.5), [*prompt, number]
            turns.append((time, prompt))
    return [prompt for _, prompt in sorted(turns)]


def test_it_starts_as_lru():
    pools = [BlockPool(1, 40, 0, eviction) for eviction in ("adaptive", "lru")]
    for prompt in [[1] * 5, [2] * 5, [1] * 6, [1, 1, 3], *([number] * 5 for number in range(10, 60))]:
        for pool in pools:
            serve(pool, prompt)
        adaptive, lru = ([block.hash for block in pool.eviction_order()] for pool in pools)
        assert adaptive == lru


@pytest.mark.parametrize("host_blocks", [0, 150])
def test_chats_that_keep_coming_back_outlast_those_that_come_once(host_blocks):
    prompts = chats(1000, [0.15, 0.9, 0.9, 0.9], pause=30)
    assert hit_rate(prompts, "adaptive", host_blocks) > hit_rate(prompts, "lru", host_blocks) + 0.1


def test_it_learns_the_opposite_when_only_first_turns_come_back():
    prompts = chats(1000, [1.0], pause=25)
    assert hit_rate(prompts, "adaptive") > hit_rate(prompts, "lru") + 0.1


def test_a_cycle_larger_than_the_cache_is_partly_kept():
    prompts = [[number] * CHAT_BLOCKS for number in range(60)] * 20
    assert hit_rate(prompts, "lru") == 0 and hit_rate(prompts, "adaptive") > 0.3


def test_it_keeps_up_with_lru_when_recency_is_all_that_matters():
    prompts = chats(1000, [0.6] * 10, pause=6)
    assert hit_rate(prompts, "adaptive") > hit_rate(prompts, "lru") - 0.01


def test_it_is_lru_while_most_blocks_come_back_in_time():
    prompts = chats(300, [0.9] * 20, pause=1.5)
    ideal = sum(len(prompt) - 1 for prompt in prompts if len(prompt) > CHAT_BLOCKS) / sum(map(len, prompts))
    assert 0.5 < hit_rate(prompts, "adaptive") == hit_rate(prompts, "lru") < ideal


def test_it_follows_a_change_in_the_traffic():
    pool = BlockPool(1, CACHE_BLOCKS)
    for prompt in chats(1000, [0.15, 0.9, 0.9, 0.9], pause=30):
        serve(pool, prompt)
    later = chats(1500, [1.0], pause=15, first=1000)
    hits = [serve(pool, prompt) for prompt in later]
    assert sum(hits[-1000:]) > 0.9 * 500 * CHAT_BLOCKS


def test_a_cache_that_never_evicts_does_not_pile_up_records():
    pool = BlockPool(1, 16)
    chain = TokenChain([1] * 4, 1)
    for _ in range(2000):
        table = pool.acquire(pool.match(chain, 3), 4, 0)
        pool.store(table, chain, 4, 0)
        pool.release(table, 4, 0)
    assert pool._forecast.epoch > 10 * AGE_EDGES[-1] and not pool.history.evicted_blocks
    assert len(pool._forecast._cohorts) + sum(len(queue._heap) for queue in pool._idle.values()) < 10
