from collections import Counter

import pytest

from router.scheduling.request import TokenizedRequest
from router.scheduling.traffic_split import PoolShare, TrafficSplit
from tests.support.placing import Placing, tokenized
from tests.support.traffic import tokens


class Pools(Placing):
    """A and B are one pool, and C and D another."""

    def __init__(self, first, second):
        super().__init__("ABCD")
        self.split, self.turns = TrafficSplit(), Counter()
        self.divide(first, second)

    def divide(self, first, second):
        self.split.share_of = {self.workers[name]: first if name in "AB" else second for name in "ABCD"}

    def step(self, share):
        self.divide(PoolShare(1 - share, 1, "old", 2), PoolShare(share, 1, "new", 2))

    def turn(self, chat, only="ABCD", prefix=0):
        """The pool that serves the chat's next turn."""
        self.turns[chat] += 1
        prompt = tokens("system", prefix) + tokens(chat, 60 * self.turns[chat])
        sent = tokenized(prompt, conversation=chat + 1)
        decision = self.placer.decide(sent, [self.workers[name] for name in only], self.now_s, split=self.split)
        self.sample = self.split.note(sent, decision.candidates, decision.chosen, decision.home, self.now_s)
        active = self.placer.dispatch(decision, self.now_s)
        self.publish(active.worker.id, prompt)
        self.answer(active, 0.01)
        self.finish(active)
        return "first" if active.worker.id in "AB" else "second"


@pytest.mark.parametrize("prefix", [0, 400])
def test_weights_divide_new_conversations_and_never_move_running_ones(prefix):
    pools = Pools(PoolShare(0.8, 0.8, workers=2), PoolShare(0.2, 0.2, workers=2))
    homes = [pools.turn(chat, prefix=prefix) for chat in range(50)]
    assert 8 <= homes.count("second") <= 12
    assert [pools.turn(chat, prefix=prefix) for chat in range(50)] == homes


def test_new_conversations_move_first_and_running_ones_once_when_the_step_requires_it():
    pools = Pools(PoolShare(1, 1, workers=2), PoolShare(0, 0))
    paths = {chat: [pools.turn(chat, "AB")] for chat in range(20)}
    pools.step(0.5)
    assert {pools.turn(chat) for chat in paths} == {"first"}
    assert {pools.turn(chat) for chat in range(100, 105)} == {"second"}
    pools.split.forcing_from_s = 0
    for share, rounds in ((0.5, 4), (1.0, 2)):
        pools.step(share)
        for _ in range(rounds):
            for chat, path in paths.items():
                path.append(pools.turn(chat))
        assert sum(path[-1] == "second" for path in paths.values()) == pytest.approx(20 * share, abs=4)
    assert all(path == sorted(path) and path[-1] == "second" for path in paths.values())


def test_a_conversation_that_paused_moves_and_its_cold_turn_counts_for_no_gate():
    pools = Pools(PoolShare(1, 1, workers=2), PoolShare(0, 0))
    pools.turn(1, "AB")
    pools.step(1.0)
    pools.split.pause_s, pools.now_s = 60, 61
    assert (pools.turn(1), pools.sample.kind) == ("second", None)
    assert (pools.turn(1), pools.sample.kind) == ("second", "returning stream")


def test_a_pool_gets_no_more_than_its_ready_workers_can_carry():
    pools = Pools(PoolShare(0, 1, "old", 2), PoolShare(1, 1, "new", 4))
    assert Counter(pools.turn(chat, "ABC") for chat in range(40)) == {"first": 30, "second": 10}
    pools.send(tokens("long", 200_000), only="C")
    assert {pools.turn(chat, "ABC") for chat in range(40, 50)} == {"first"}


def test_a_pool_gets_its_share_of_prompts_when_other_requests_alternate_with_them():
    pools = Pools(PoolShare(0.5, 0.5, workers=2), PoolShare(0.5, 0.5, workers=2))
    homes = []
    for chat in range(40):
        homes.append(pools.turn(chat))
        plain = TokenizedRequest([], 0)
        decision = pools.placer.decide(plain, list(pools.workers.values()), pools.now_s, split=pools.split)
        pools.split.note(plain, decision.candidates, decision.chosen, decision.home, pools.now_s)
    assert homes.count("second") == 20
