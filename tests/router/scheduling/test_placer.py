from collections import Counter

import pytest

from router.scheduling.index import BlockIndex, FeedGapError
from router.scheduling.shared_prefixes import SharedPrefixes
from tests.support.placing import Placing, tokenized
from tests.support.traffic import tokens
from worker.protocol.feed import Change, Load
from worker.protocol.hashing import pack_hashes

PROMPT = tokens(1, 4000)


def outcome(decision):
    return decision.chosen.worker.id, decision.reason, decision.chosen.match.tokens


def test_the_longest_match_wins_on_an_idle_fleet():
    placing = Placing("ABC")
    placing.publish("A", PROMPT[:1000])
    placing.publish("B", PROMPT[:3000])
    assert outcome(placing.decide(PROMPT)) == ("B", "cache_match", 2992)


@pytest.mark.parametrize(("length", "hit"), [(15, 0), (16, 0), (17, 16), (31, 16), (32, 16), (33, 32)])
def test_predictions_follow_the_engines_rounding(length, hit):
    placing = Placing("A")
    placing.publish("A", PROMPT)
    assert placing.decide(PROMPT[:length]).chosen.match.tokens == hit


def test_each_worker_is_matched_at_its_own_block_size_and_a_batch_by_all_its_prompts():
    placing = Placing("A")
    placing.add("B", block_size=768)
    for name in "AB":
        placing.publish(name, PROMPT)
    assert [candidate.match.tokens for candidate in placing.decide(PROMPT, PROMPT[:100]).candidates] == [
        3984 + 96,
        3840,
    ]


def test_a_match_loses_when_waiting_costs_more_than_it_saves():
    placing = Placing()
    placing.publish("A", PROMPT[:200])
    placing.send(tokens(2, 30_000), only="A")
    assert outcome(placing.decide(PROMPT)) == ("B", "load", 0)


def test_a_host_hit_is_priced_between_a_device_hit_and_a_miss():
    placing = Placing("ABC")
    placing.publish("A", PROMPT)
    placing.publish("B", PROMPT)
    placing.publish("B", PROMPT, "host", start=100)
    device, host, miss = placing.decide(PROMPT).candidates
    assert (host.match.tokens, host.match.host_tokens) == (3984, 3984 - 1600)
    assert device.cost_s < host.cost_s < miss.cost_s


@pytest.mark.parametrize(("prefix", "own"), [(0, 50), (24, 12), (100, 10), (512, 4000)])
def test_new_prompts_spread_although_they_arrive_singly_and_share_an_opening(prefix, own):
    placing = Placing("ABCD")
    served = Counter(placing.serve(tokens(0, prefix) + tokens(seed, own)) for seed in range(1, 41))
    assert len(served) == 4 and max(served.values()) <= 16


def test_a_short_chat_stays_home_even_when_a_turn_adds_no_block():
    placing = Placing()
    assert len({placing.serve(PROMPT[:length]) for length in (40, 44, 47, 47, 52, 60)}) == 1


def test_a_burst_shares_a_long_prefix_before_the_feed_confirms_it():
    placing = Placing("ABCD")
    assert len({placing.send(tokens(0, 8000) + tokens(seed, 50)).worker for seed in range(1, 9)}) == 1
    decision = placing.decide(tokens(0, 8001))
    assert (decision.reason, decision.chosen.match.confirmed_tokens) == ("pending_match", 0)


def test_a_burst_with_a_short_opening_spreads():
    placing = Placing("ABCD")
    sent = Counter(placing.send(tokens(0, 40) + tokens(seed, 30)).worker for seed in range(1, 13))
    assert len(sent) == 4 and max(sent.values()) <= 4


@pytest.mark.parametrize("ending", ["failure", "silence", "reset", "eviction"])
def test_a_claim_ends(ending):
    placing = Placing("A")
    active = placing.send(PROMPT)
    if ending != "failure":
        placing.answer(active)
    placing.finish(active)
    assert (placing.decide(PROMPT).reason == "pending_match") == (ending != "failure")
    if ending == "silence":
        placing.now_s += 6
    elif ending == "reset":
        placing.publish("A", [], "gone", reset=True)
    elif ending == "eviction":
        placing.publish("A", PROMPT)
        placing.publish("A", PROMPT, "gone")
    assert outcome(placing.decide(PROMPT)) == ("A", "cold", 0)


def test_prefill_rates_are_learned_from_replies():
    placing = Placing()
    for seed in range(20):
        for name, token_s in (("A", 1e-3), ("B", 3e-3)):
            active = placing.send(tokens((seed, name), 200 + 40 * seed), only=name)
            placing.answer(active, 0.05 + token_s * active.match.work)
            placing.finish(active)
    assert [worker.token_s for worker in placing.workers.values()] == pytest.approx([1e-3, 3e-3], rel=0.1)


def test_the_baseline_policies():
    round_robin = Placing("ABC", "round_robin")
    turns = [round_robin.serve(PROMPT) for _ in range(6)]
    assert turns[:3] == turns[3:] and len(set(turns)) == 3
    for policy, chosen in (("least_load", "B"), ("longest_match", "A")):
        placing = Placing(policy=policy)
        placing.publish("A", PROMPT[:32])
        placing.send(tokens(2, 30_000), only="A")
        assert placing.decide(PROMPT).chosen.worker.id == chosen


def test_consistent_hash_moves_only_the_conversations_of_a_worker_that_leaves():
    placing = Placing("ABC", "consistent_hash")
    before, after = (
        [placing.decide(tokens((only, key), 20), only=only, conversation=key).chosen.worker.id for key in range(60)]
        for only in ("ABC", "AB")
    )
    assert set(before) == set("ABC")
    assert all(old in (new, "C") for old, new in zip(before, after, strict=True))


def test_the_index_ignores_repeats_and_other_epochs_and_notices_a_gap():
    index = BlockIndex("new", 0)

    def apply(seq, epoch="new"):
        return index.apply(Change(epoch=epoch, seq=seq, device=pack_hashes([seq])))

    assert [apply(1), apply(1), apply(2, "old"), apply(2)] == [True, False, False, True]
    with pytest.raises(FeedGapError):
        apply(4)
    assert set(index.tiers) == {1, 2}


def test_one_overloaded_worker_does_not_turn_affinity_off():
    placing = Placing("ABC")
    for name, active in (("A", 50), ("B", 3), ("C", 2)):
        for number in range(active):
            placing.answer(placing.send(tokens((name, number), 1000), only=name))
    for name in "AB":
        placing.publish(name, PROMPT)
    assert outcome(placing.decide(PROMPT)) == ("B", "cache_match", 3984)


def test_a_burst_whose_first_dispatch_fails_gathers_on_another_worker():
    placing = Placing("ABC")
    failed = placing.send(tokens(0, 8000))
    placing.finish(failed)
    assert placing.decide(tokens(0, 8000)).best.match.tokens == 0
    others = "ABC".replace(failed.worker.id, "")
    home = placing.send(tokens(0, 8000), only=others).worker
    assert {placing.send(tokens(0, 8000) + tokens(seed, 50)).worker for seed in range(1, 8)} == {home}


def test_load_that_came_by_another_way_counts_and_the_routers_own_does_not_count_twice():
    placing = Placing()
    for number in range(3):
        placing.answer(placing.send(tokens(number, 100), only="A"))
    for name, running in (("A", 3), ("B", 20)):
        placing.workers[name].note_report(Load(running=running, free_tokens=1 << 19), placing.now_s)
    assert [worker.requests for worker in placing.workers.values()] == [3, 20]
    assert placing.decide(PROMPT[:500]).chosen.worker.id == "A"


def test_a_long_cold_prompt_avoids_the_worker_to_which_many_turns_return():
    fleet = Placing()
    history, other = tokens("history", 4000), tokens("other", 4000)
    fleet.serve(history, only="A")
    for turn in range(50):
        fleet.serve(history + tokens(("turn", turn), 5), only="A")
    fleet.serve(other, only="B")
    costs_s = {each.id: each.prefill_s for each in fleet.decide(tokens("cold", 60_000)).candidates}
    assert costs_s["A"] > costs_s["B"] + 1


def test_prompts_that_part_late_in_a_large_block_are_seen_to_share_their_prefix():
    prefixes, shared = SharedPrefixes(), tokens("shared", 512 + 300)
    for number in range(3):
        prefixes.record(tokenized(shared + tokens(number, 600)), 512, 512, 0.0)
    assert prefixes.share(tokenized(shared + tokens("new", 600)), 512, 512, 0.0) == pytest.approx(1 / 3)
