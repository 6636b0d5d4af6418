from itertools import permutations

import pytest

from router.scheduling.sessions import Binding, SessionRules, Sessions
from tests.support.placing import Placing
from tests.support.traffic import tokens


def test_a_session_stays_although_another_worker_holds_more():
    placing = Placing()
    home = placing.serve(tokens(1, 100), session=7)
    placing.publish("AB".replace(home, ""), tokens(2, 2000))
    decision = placing.decide(tokens(2, 2000), session=7)
    assert (decision.chosen.worker.id, decision.reason) == (home, "session")


@pytest.mark.parametrize(("strict", "chosen"), [(False, "B"), (True, "A")])
def test_only_a_strict_session_bears_a_far_dearer_worker(strict, chosen):
    placing = Placing()
    placing.placer.sessions.rules = SessionRules(strict=strict)
    placing.serve(tokens(1, 100), only="A", session=7)
    placing.send(tokens(2, 200_000), only="A")
    assert placing.serve(tokens(1, 200), session=7) == chosen


def test_a_session_whose_worker_is_gone_moves_once():
    placing = Placing()
    placing.serve(tokens(1, 1000), only="A", session=7)
    assert [placing.serve(tokens(1, 1000), only=only, session=7) for only in ("B", "AB")] == ["B", "B"]


def test_sessions_idle_out_and_are_bounded():
    sessions = Sessions(SessionRules(idle_s=10, limit=3))
    for key in (1, 2, 3, 1, 4):
        sessions.bind(key, "A", 0)
    assert [sessions.home(key, 9) for key in (1, 2, 3, 4)] == ["A", None, "A", "A"]
    sessions.bind(5, "A", 10)
    assert (sessions.home(1, 10), len(sessions), len(sessions.take_unpublished())) == (None, 1, 1)


@pytest.mark.parametrize(("moves", "winner"), [(0, "A"), (1, "C")])
def test_replicas_agree_in_whatever_order_they_hear(moves, winner):
    for order in permutations([Binding(7, "A", 0, 2), Binding(7, "B", 0, 1), Binding(7, "C", moves, 0)]):
        sessions = Sessions(SessionRules())
        for binding in order:
            sessions.merge(binding, 3)
        assert sessions.home(7, 3) == winner
