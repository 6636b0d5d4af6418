"""What the router learns of a link between workers."""

import pytest

from router.scheduling.link import TRUSTED_S, Link


def test_a_link_is_unknown_until_it_has_carried_something():
    link = Link()
    assert (link.seconds(1000), link.is_due(0)) == (None, True)
    for tokens in (1000, 4000, 2000):
        link.observe(tokens, tokens / 1e5, 0)
    assert (link.seconds(8000), link.is_due(1)) == (pytest.approx(0.08, rel=0.1), False)


def test_a_slow_link_is_tried_less_and_less_often_and_is_believed_once_it_is_quick():
    link = Link()
    link.observe(1000, 10, 0)
    assert link.is_due(TRUSTED_S)
    link.note_trial(TRUSTED_S)
    link.observe(1000, 10, TRUSTED_S)
    assert (link.is_due(2.5 * TRUSTED_S), link.is_due(3 * TRUSTED_S)) == (False, True)
    link.note_trial(3 * TRUSTED_S)
    link.observe(1000, 0.01, 3 * TRUSTED_S)
    assert link.seconds(1000) == pytest.approx(0.01, rel=0.1)
