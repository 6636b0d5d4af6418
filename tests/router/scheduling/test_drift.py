"""Predicted hits against the counts in replies."""

import pytest

from tests.support.placing import Placing
from tests.support.traffic import tokens
from worker.protocol.feed import Coverage

OLD = tokens(1, 1000)
OTHER = tokens(2, 1000)


@pytest.fixture
def placing():
    placing = Placing("A")
    placing.kv_cache = placing.workers["A"].kv_cache
    for prompt in (OLD, OTHER):
        placing.publish("A", prompt)
    return placing


def reply(placing, prompt, cached_tokens, prompt_tokens=None, meanwhile=lambda: None):
    active = placing.send(prompt)
    placing.answer(active)
    placing.finish(active, prompt_tokens or len(prompt), cached_tokens)
    meanwhile()
    placing.now_s += 1
    placing.decide(prompt)


def test_an_unannounced_reset_ends_all_old_credit_until_replies_agree_again(placing):
    reply(placing, OLD, 0)
    assert (placing.kv_cache.drift.counts, placing.kv_cache.quality) == ({"lost": 1}, "partial")
    assert [placing.decide(prompt).chosen.match.tokens for prompt in (OLD, OTHER)] == [992, 0]
    for _ in range(8):
        reply(placing, OLD, 992)
    assert placing.kv_cache.quality == "exact"


@pytest.mark.parametrize("reset", [False, True])
def test_a_miss_that_the_feed_explains_a_little_later_is_no_drift(placing, reset):
    reply(placing, OLD, 0, meanwhile=lambda: placing.publish("A", OLD, "gone", reset=reset))
    assert (placing.kv_cache.drift.checked, placing.kv_cache.drift.counts, placing.kv_cache.quality) == (1, {}, "exact")


@pytest.mark.parametrize(
    ("cause", "known", "cached_tokens", "prompt_tokens"),
    [("lost", True, 500, None), ("tokens", True, 992, 1007), ("unseen", False, 992, None)],
)
def test_lasting_drift_is_named_and_one_odd_reply_is_not(placing, cause, known, cached_tokens, prompt_tokens):
    causes = []
    for number in range(4):
        reply(placing, OLD if known else tokens(("new", number), 1000), cached_tokens, prompt_tokens)
        causes.append(placing.kv_cache.drift.cause)
    assert causes == [None, None, None, cause]


def test_a_partial_index_still_matches_and_may_be_exceeded(placing):
    placing.kv_cache.coverage = Coverage.PARTIAL
    for number in range(5):
        reply(placing, tokens(("new", number), 1000), 992)
    assert (placing.kv_cache.drift.counts, placing.decide(OLD).reason) == ({}, "cache_match")


@pytest.mark.parametrize("overtaker_ends_first", [False, True])
def test_a_hit_on_the_blocks_of_a_request_that_overtook_is_no_drift(placing, overtaker_ends_first):
    new = tokens("new", 1000)
    replies = [(placing.send(new), 992), (placing.send(new), 0)]
    if overtaker_ends_first:
        replies.reverse()
    for active, cached_tokens in replies:
        placing.answer(active)
        placing.finish(active, len(new), cached_tokens)
    assert (placing.kv_cache.drift.checked, placing.kv_cache.drift.counts) == (2, {})
