"""Predictions, drift and miss causes where an engine hits less than it holds."""

import pytest

from router.admin.explanation import explain_placement
from router.scheduling.usable_hit import UsableHit
from router.telemetry.miss_attribution import Misses, Prediction, break_down
from router.telemetry.request_log import Placement
from tests.support.placing import Placing
from tests.support.traffic import tokens
from worker.protocol.feed import Change, HitLimits, checkpoint_hash
from worker.protocol.hashing import block_hashes, pack_hashes

SYSTEM = tokens(1, 1024)
FIRST, SECOND, THIRD = (SYSTEM + tokens(seed, 513) for seed in "abc")
FOLLOWED = HitLimits(hybrid=True, checkpoints=True)


class Limited(Placing):
    """One worker with blocks of 16, which holds FIRST."""

    def __init__(self, limits):
        super().__init__("A")
        self.kv_cache = self.workers["A"].kv_cache
        self.kv_cache.usable = UsableHit(limits)
        self.publish("A", FIRST)

    def checkpoint(self, prefix, place="device"):
        packed = pack_hashes([checkpoint_hash(block_hashes(prefix)[-1])])
        change = Change(epoch="epoch", seq=self.kv_cache.index.seq + 1, **{place: packed})
        self.placer.apply(self.workers["A"], change, self.now_s)

    def predicted(self, prompt):
        return self.decide(prompt).chosen.match.tokens

    def reply(self, prompt, cached_tokens, meanwhile=lambda: None):
        """Returns the misses. The pending blocks expire afterwards, so the cache stays as it was."""
        decision = self.decide(prompt)
        prediction = Prediction.of(decision, 0)
        active = self.placer.dispatch(decision, self.now_s)
        self.answer(active)
        self.finish(active, len(prompt), cached_tokens)
        meanwhile()
        self.now_s += 10
        self.decide(prompt)
        return break_down(prediction, len(prompt), cached_tokens).missed_tokens

    @property
    def verdict(self):
        return self.kv_cache.quality, self.kv_cache.drift.counts


def test_a_hit_is_predicted_to_the_deepest_checkpoint_within_the_held_blocks():
    placing = Limited(FOLLOWED)
    placing.checkpoint(FIRST)
    assert [placing.predicted(prompt) for prompt in (FIRST + tokens(2, 100), SECOND)] == [1536, 0]
    assert placing.reply(SECOND, 0) == Misses(new=512, partial_block=1025)
    placing.checkpoint(SYSTEM)
    assert placing.predicted(THIRD) == 1024
    placing.publish("A", FIRST, "gone", start=90)
    assert (placing.predicted(FIRST), placing.verdict) == (1024, ("exact", {}))


def test_prompts_in_flight_count_for_their_ends_and_their_branch_points():
    placing = Limited(FOLLOWED)
    system = tokens(2, 1024)
    first, second, third = (system + tokens(seed, 513) for seed in "abc")
    placing.send(first)
    assert [placing.predicted(prompt) for prompt in (first, second)] == [1536, 0]
    placing.send(second)
    assert (placing.predicted(third), placing.decide(third).reason) == (1024, "pending_match")


def test_a_checkpoint_that_the_feed_withdraws_a_little_later_is_no_drift():
    placing = Limited(FOLLOWED)
    placing.checkpoint(SYSTEM)
    placing.reply(SECOND, 0, meanwhile=lambda: placing.checkpoint(SYSTEM, "gone"))
    assert placing.verdict == ("exact", {})


def test_listed_checkpoints_that_keep_missing_are_drift_and_one_miss_is_not():
    placing = Limited(FOLLOWED)
    causes = []
    placing.checkpoint(SYSTEM)
    for seed in range(4):
        placing.reply(SYSTEM + tokens(("own", seed), 100), 0)
        causes.append(placing.kv_cache.drift.cause)
    assert causes == [None, None, None, "lost"]


@pytest.mark.parametrize("limits", [HitLimits(hybrid=True), HitLimits(True, True, True)], ids=["unlisted", "both"])
def test_a_shortfall_of_a_hit_that_is_only_bounded_is_neither_drift_nor_stale(limits):
    placing = Limited(limits)
    placing.checkpoint(SYSTEM)
    for _ in range(8):
        assert placing.predicted(SECOND) == 1024
        assert placing.reply(SECOND, 0) == Misses(new=512, partial_block=1025)
    assert placing.verdict == ("exact", {})


def test_a_dropped_block_is_no_drift_and_is_soon_predicted():
    placing = Limited(HitLimits(speculative=True))
    predictions = []
    for _ in range(5):
        predictions.append(placing.predicted(SECOND))
        assert placing.reply(SECOND, 1008) == Misses(new=512, partial_block=17)
    assert (predictions, placing.verdict) == ([1024, 1024, 1008, 1008, 1008], ("exact", {}))


def test_a_block_that_is_lost_only_now_and_then_is_no_drift_and_is_not_predicted():
    """Where a block's key covers the next token, only a prompt that parts at its very end loses it."""
    placing = Limited(HitLimits(speculative=True))
    for _ in range(5):
        placing.reply(SECOND, 1008)
        placing.reply(FIRST, 1536)
    assert (placing.predicted(FIRST), placing.verdict) == (1536, ("exact", {}))


@pytest.mark.parametrize("limits", [HitLimits(), HitLimits(speculative=True)], ids=["ordinary", "speculative"])
def test_an_unannounced_reset_is_still_found_at_once(limits):
    placing = Limited(limits)
    assert placing.reply(SECOND, 0).stale >= 1008
    assert placing.verdict == ("partial", {"lost": 1})


def test_without_speculation_one_block_short_is_drift():
    placing = Limited(HitLimits())
    assert placing.reply(SECOND, 1008).stale == 16
    assert placing.kv_cache.drift.counts == {"lost": 1}


def test_the_explanation_says_what_was_held_and_could_not_be_used():
    prediction = Prediction.of(Limited(FOLLOWED).decide(SECOND), 0)
    placement = Placement("A", "cold", "cache_aware", True, 16, prediction, [], None)
    lines = explain_placement(placement, paused=False, max_tokens=1, room_tokens=1 << 20)["explanation"]
    assert any(line.startswith("The worker held 1024 of the missed tokens and could not use them") for line in lines)
