"""The tables of a worker's life cycle."""

import pytest

from router.fleet.discovery.endpoints import Presence
from router.fleet.lifecycle import Event, Lifecycle

WAYS_TO = {
    "starting": [],
    "warming": [Event.WARMUP_STARTED],
    "ready": [Event.CHECK_PASSED],
    "down": [Event.CHECK_PASSED, Event.REQUEST_REFUSED],
}


def after(*events):
    lifecycle = Lifecycle()
    for event in events:
        lifecycle.handle(event)
    return lifecycle


@pytest.mark.parametrize("failure", [Event.CHECK_FAILED, Event.CHECK_REFUSED])
def test_a_new_worker_is_down_only_after_its_second_failed_check(failure):
    assert after(failure).state == "starting"
    assert after(failure, Event.CHECK_FAILED_AGAIN).state == "down"


def test_a_ready_worker_outlasts_one_slow_check_but_not_two():
    assert after(Event.CHECK_PASSED, Event.CHECK_FAILED).state == "ready"
    assert after(Event.CHECK_PASSED, Event.CHECK_FAILED, Event.CHECK_FAILED_AGAIN).state == "down"


@pytest.mark.parametrize("refusal", [Event.CHECK_REFUSED, Event.REQUEST_REFUSED])
def test_a_refused_connection_takes_a_ready_worker_down_at_once(refusal):
    assert after(Event.CHECK_PASSED, refusal).state == "down"


@pytest.mark.parametrize("state", ["starting", "warming", "down"])
def test_a_refused_request_changes_no_other_state(state):
    assert after(*WAYS_TO[state], Event.REQUEST_REFUSED).state == state


@pytest.mark.parametrize("state", ["starting", "warming", "down"])
def test_only_a_passed_check_makes_a_worker_ready(state):
    assert [event for event in Event if after(*WAYS_TO[state], event).state == "ready"] == [Event.CHECK_PASSED]


@pytest.mark.parametrize("state", ["starting", "down"])
def test_a_worker_that_joins_or_returns_takes_no_requests_while_it_warms(state):
    lifecycle = after(*WAYS_TO[state], Event.WARMUP_STARTED)
    assert lifecycle.state == "warming"
    assert not lifecycle.is_usable(Presence.READY)


def test_a_worker_is_probed_once_a_check_has_ended_either_way():
    assert not after(Event.WARMUP_STARTED, Event.REQUEST_REFUSED, Event.DRAINED).probed
    assert after(Event.CHECK_REFUSED).probed
    assert after(Event.CHECK_PASSED).probed


def test_a_worker_that_was_ever_ready_has_served():
    assert not after(Event.WARMUP_STARTED, Event.CHECK_FAILED).has_served
    assert after(*WAYS_TO["down"]).has_served


@pytest.mark.parametrize("state", WAYS_TO)
def test_draining_hides_the_health_and_does_not_change_it(state):
    drained = after(Event.DRAINED, *WAYS_TO[state])
    assert (drained.state, drained.shown_state(Presence.READY)) == (state, "draining")
    assert not drained.is_usable(Presence.READY)
    drained.handle(Event.UNDRAINED)
    assert drained.shown_state(Presence.READY) == state


@pytest.mark.parametrize(
    ("presence", "shown"),
    [(Presence.READY, "ready"), (Presence.UNREADY, "starting"), (Presence.TERMINATING, "draining"), (None, "starting")],
)
def test_discovery_can_withhold_a_healthy_worker(presence, shown):
    lifecycle = after(Event.CHECK_PASSED)
    assert lifecycle.shown_state(presence) == shown
    assert lifecycle.is_usable(presence) == (shown == "ready")
