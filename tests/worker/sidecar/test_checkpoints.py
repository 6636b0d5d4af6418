"""A hybrid model's window and state groups, as vLLM announces them."""

import random
from collections import Counter

import pytest

from tests.support.kv_events import pack_batch
from tests.support.mirrored import Mirrored
from tests.support.traffic import tokens
from worker.protocol.feed import HitLimits, checkpoint_hash
from worker.protocol.hashing import block_hashes
from worker.sidecar.state_file import read_state, write_state

PROMPT = tokens(1, 28)
WINDOW = {"group_idx": 1, "kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 9}  # two blocks
STATE = {"group_idx": 2, "kv_cache_spec_kind": "mamba"}
REPLAY = "tcp://127.0.0.1:1"  # never opened


def checkpoints(engine, prompt=PROMPT):
    """The lengths, in blocks, at which the feed says that a hit can end."""
    device, _ = engine.published()
    hashes = block_hashes(prompt, 4)
    return [n for n, each in enumerate(hashes, 1) if each in device and checkpoint_hash(each) in device]


def limits(engine):
    return engine.rank.feed.log.worker.hit_limits


async def test_an_ordinary_model_has_no_limits_and_lists_only_blocks():
    engine = Mirrored()
    engine.send(engine.stored(PROMPT))
    assert (limits(engine), engine.published()[0]) == (HitLimits(), set(block_hashes(PROMPT, 4)))


async def test_a_checkpoint_needs_a_whole_window_or_one_that_reaches_the_start():
    engine = Mirrored()
    windows = [engine.stored(PROMPT, first, end, **WINDOW) for first, end in [(0, 1), (2, 3), (4, 7)]]
    engine.send(*windows, engine.stored(PROMPT))
    assert (limits(engine), checkpoints(engine)) == (HitLimits(hybrid=True, checkpoints=True), [1, 6, 7])
    assert engine.rank.feed.status().load.checkpoints == 3
    engine.send(engine.removed(PROMPT, 4, 5, group_idx=1))
    assert (checkpoints(engine), engine.tiers(PROMPT)) == ([1, 7], "ddddddd")


@pytest.mark.parametrize(
    "fields",
    [
        {"kv_cache_spec_kind": "chunked_local_attention"},
        {"kv_cache_spec_sliding_window": None},
        {"block_size": 2},
        {"medium": "CPU"},
    ],
    ids=["another kind", "no window size", "its own block size", "offloaded"],
)
async def test_a_group_that_cannot_be_followed_only_bounds_the_hit(fields):
    engine = Mirrored()
    engine.send(engine.stored(PROMPT, **WINDOW) | fields, engine.stored(PROMPT))
    assert (limits(engine), engine.published()[0]) == (HitLimits(hybrid=True), set(block_hashes(PROMPT, 4)))


async def test_new_limits_start_an_epoch_so_that_no_reader_has_blocks_without_them():
    engine = Mirrored()
    engine.send(engine.stored(PROMPT))
    epoch = engine.rank.feed.log.epoch
    engine.send(engine.stored(PROMPT, 6, **STATE))
    assert engine.rank.feed.log.epoch != epoch
    assert checkpoints(engine) == [7]


@pytest.mark.parametrize("loss", ["reset", "gap"])
async def test_no_checkpoint_outlasts_a_reset_or_lost_events(loss):
    engine = Mirrored()
    engine.send(engine.stored(PROMPT, 3, 4, **STATE), engine.stored(PROMPT, 0, 5))
    if loss == "reset":
        engine.send(engine.dialect.cleared())
    else:
        engine.deliver(5, engine.batch())
    assert engine.published() == [set(), set()]
    engine.send(engine.stored(PROMPT, 6, **STATE), engine.stored(PROMPT))
    assert checkpoints(engine) == [7]


async def test_full_blocks_may_fill_the_room_that_the_capacity_sets_aside_for_windows():
    engine = Mirrored()
    engine.rank.mirror.capacity_tokens, engine.rank.mirror.pool_pages = 32, 24
    for _ in range(2):
        engine.send(engine.stored(PROMPT, 5, **WINDOW), engine.stored(PROMPT))
    engine.send(engine.removed(PROMPT))
    assert checkpoints(engine) == [7]


@pytest.mark.parametrize(("has_windows", "expected"), [(True, ([4, 7], "exact")), (False, ([7], "partial"))])
async def test_the_state_file_carries_checkpoints_and_one_without_them_is_partial(tmp_path, has_windows, expected):
    before = Mirrored()
    last = before.batch(before.stored(PROMPT, 2, 4, **WINDOW), before.stored(PROMPT, 0, 4))
    before.deliver(0, last)
    header, records = before.rank.export()
    if not has_windows:
        header.mirror.windowed_groups = []
    write_state(tmp_path / "state", header, records)
    after = Mirrored(replay=REPLAY, saved=read_state(tmp_path / "state", before.rules))
    after.replay({0: last, 1: pack_batch([after.stored(PROMPT, 5, **WINDOW), after.stored(PROMPT, 4)])})
    assert (checkpoints(after), after.coverage) == expected


@pytest.mark.parametrize("seed", range(3))
async def test_the_checkpoints_equal_a_count_from_scratch_through_random_stores_and_removals(seed, monkeypatch):
    monkeypatch.setattr("worker.sidecar.block_map.LINGERING_BLOCKS", 2)
    engine, rng, copies = Mirrored(), random.Random(seed), Counter()
    prompts = [PROMPT, PROMPT[:8] + tokens(2, 20), PROMPT[:16] + tokens(3, 12), tokens(4, 28)]
    fields = {0: {}, 1: WINDOW | {"kv_cache_spec_sliding_window": 13}, 2: STATE}
    needed_blocks = {0: 7, 1: 3, 2: 1}
    engine.send(*(engine.stored(tokens(5, 4), **each) for each in fields.values()))

    def random_event():
        prompt, group, end = rng.choice(prompts), rng.randrange(3), rng.randint(1, 7)
        first = rng.randrange(end)
        if rng.random() < 0.35:
            first = first if group else 0
            copies.update((group, digest) for digest in engine.digests(prompt)[first:end])
            return engine.stored(prompt, first, end, **fields[group])
        held = [digest for digest in engine.digests(prompt)[first:] if copies[group, digest]]
        copies.subtract((group, digest) for digest in held)
        return engine.dialect.removed(held, group_idx=group)

    def resumable(digests):
        return all(copies[group, digest] for group, need in needed_blocks.items() for digest in digests[-need:])

    found = 0
    for _ in range(300):
        engine.send(*(random_event() for _ in range(rng.randint(1, 4))))
        for prompt in prompts:
            expected = [n for n in range(1, 8) if resumable(engine.digests(prompt)[:n])]
            assert checkpoints(engine, prompt) == expected
            found += len(expected)
    assert found > 100
