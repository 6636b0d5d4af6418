"""Lost, repeated, late and corrupt batches, in orders that real sockets cannot be made to give."""

import pytest

from tests.support.kv_events import pack_batch
from tests.support.mirrored import Mirrored
from tests.support.traffic import tokens

A, B, C = (tokens(seed, 12) for seed in "abc")
REPLAY = "tcp://127.0.0.1:1"  # never opened


def held(engine):
    return [engine.tiers(prompt) for prompt in (A, B, C)]


def with_a_gap(engine):
    """Delivers batches 0, 1, 3 and 3. The missing one held a removal."""
    events = engine.stored(A), engine.stored(B), engine.removed(A, 1), engine.stored(C)
    buffer = dict(enumerate(map(engine.batch, events)))
    for seq in (0, 1, 3, 3):
        engine.deliver(seq, buffer[seq])
    return buffer


async def test_a_gap_is_partial_until_the_replay_fills_it_and_a_repeat_counts_once():
    engine = Mirrored(replay=REPLAY)
    buffer = with_a_gap(engine)
    assert (engine.coverage, engine.sequencer.wants_replay) == ("partial", True)
    engine.replay(buffer)
    assert (held(engine), engine.coverage) == (["d--", "ddd", "ddd"], "exact")
    engine.send(engine.removed(C))
    assert held(engine) == ["d--", "ddd", "---"]


@pytest.mark.parametrize("replay", ["none", "too short", "silent"])
async def test_a_gap_that_cannot_be_filled_withdraws_all_that_came_before(replay):
    engine = Mirrored(replay=None if replay == "none" else REPLAY)
    buffer = with_a_gap(engine)
    if replay != "none":
        engine.replay({3: buffer[3]} if replay == "too short" else {}, finished=replay != "silent")
    assert (held(engine), engine.coverage) == (["---", "---", "ddd"], "partial")
    assert engine.sequencer.counts["lost_batches"] == 1
    engine.send(engine.stored(B + C, 3))
    assert engine.tiers(B + C) == "dddddd", "a store proves that its ancestors are still there"
    engine.send(engine.dialect.cleared())
    assert (held(engine), engine.coverage) == (["---"] * 3, "exact")


async def test_a_partial_index_is_exact_again_once_the_cache_has_turned_over():
    engine = Mirrored()
    engine.rank.mirror.capacity_tokens = 24
    engine.deliver(50, engine.batch(engine.stored(A)))
    seen = []
    for seed in range(4):
        engine.send(engine.stored(tokens(seed, 12)), engine.removed(tokens(seed, 12)))
        seen.append(engine.coverage)
    assert seen == ["partial", "partial", "partial", "exact"]


@pytest.mark.parametrize("frames", [[b"", (1).to_bytes(8), b"\xc1"], [b"one frame"], [b"", b"\xff" * 8, b""]])
async def test_a_corrupt_frame_is_counted_and_fetched_again(frames):
    engine = Mirrored(replay=REPLAY)
    engine.send(engine.stored(A))
    engine.replay({})
    engine.apply(engine.sequencer.live(frames))
    assert (engine.sequencer.counts["corrupt_batches"], engine.sequencer.wants_replay) == (1, True)
    engine.replay({1: engine.batch(engine.removed(A, 2))})
    assert (engine.tiers(A), engine.coverage) == ("dd-", "exact")


async def test_a_batch_that_is_corrupt_in_the_replay_too_is_lost_and_the_next_is_read():
    engine = Mirrored(replay=REPLAY)
    engine.send(engine.stored(A))
    engine.deliver(1, b"\xc1")
    engine.replay({1: b"\xc1"})
    engine.send(engine.stored(B))
    assert (held(engine), engine.coverage) == (["---", "ddd", "---"], "partial")


@pytest.mark.parametrize("payload", [b"{}", pack_batch([{"type": "PagesAdded"}])])
async def test_an_unknown_format_gives_no_coverage_until_a_batch_is_understood(payload):
    engine = Mirrored()
    engine.deliver(0, payload)
    assert engine.coverage == "none" and "unknown format" in engine.problem
    engine.deliver(1, engine.batch(engine.stored(A)))
    assert engine.tiers(A) == "ddd" and engine.coverage != "none"


async def test_a_falling_number_is_a_restart_and_a_late_batch_revives_nothing():
    engine = Mirrored()
    engine.send(engine.stored(A))
    engine.send(engine.stored(A + B, 3))
    late, epoch = engine.batch(engine.stored(C)), engine.rank.feed.log.epoch
    engine.deliver(0, engine.batch(engine.stored(B)))
    engine.deliver(2, late)
    assert (held(engine), engine.coverage) == (["---", "ddd", "---"], "exact")
    assert engine.rank.feed.log.epoch != epoch and engine.sequencer.counts["late_batches"] == 1


@pytest.mark.parametrize("batches", [1, 3])
async def test_a_restart_is_noticed_though_the_new_counter_overtakes_the_old(batches):
    engine = Mirrored(replay=REPLAY)
    engine.send(engine.stored(A))
    engine.apply(engine.sequencer.disconnected())
    assert (engine.tiers(A), engine.coverage) == ("---", "partial")
    buffer = {seq: engine.batch(engine.stored(B)) for seq in range(batches)}
    engine.replay(buffer)
    engine.replay(buffer)
    assert (held(engine), engine.coverage) == (["---", "ddd", "---"], "exact")


async def test_a_broken_connection_to_the_same_process_costs_nothing():
    engine = Mirrored(replay=REPLAY)
    buffer = {0: engine.batch(engine.stored(A)), 1: engine.batch(engine.stored(B))}
    engine.deliver(0, buffer[0])
    engine.apply(engine.sequencer.disconnected())
    engine.replay(buffer)
    assert (held(engine), engine.coverage) == (["ddd", "ddd", "---"], "exact")


async def test_more_copies_than_the_cache_holds_end_the_counting():
    """As when requests ask for `kv_cache_report_mode: full`, which announces hits as stores."""
    engine = Mirrored()
    engine.rank.mirror.capacity_tokens = 48
    engine.send(engine.stored(A), engine.stored(A), engine.removed(A))
    engine.send(*[engine.stored(B)] * 4)
    assert held(engine) == ["---", "ddd", "---"]
    engine.send(engine.removed(B))
    assert held(engine) == ["---"] * 3
