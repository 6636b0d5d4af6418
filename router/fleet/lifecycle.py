"""A worker's life cycle, as tables of events and transitions. It does no I/O and has no clock.

Two machines run side by side. The first follows the worker's health:

    starting ──▶ warming ──▶ ready ──▶ down ──▶ warming ──▶ ready ...

A worker with nothing to warm skips `warming`. One that says that it is asleep or paused is `paused`, and comes back
as from `down`. The second machine says whether an operator has drained the worker.
They are apart because a drained worker is still checked, so that it can take requests the moment it is undrained.
Discovery has the last word: a pod that is unready or terminating is not usable, whatever both machines say.
"""

from enum import Enum, auto
from typing import Literal

from .discovery.endpoints import Presence

State = Literal["starting", "warming", "ready", "paused", "down"]
ShownState = State | Literal["draining"]


class Event(Enum):
    """What can happen to a worker."""

    CHECK_PASSED = auto()  # a health check has passed, and any warm-up is over
    CHECK_FAILED = auto()  # the first failure in a row: a timeout, a broken connection or a 5xx
    CHECK_REFUSED = auto()  # the first failure in a row, and no connection could be made
    CHECK_FAILED_AGAIN = auto()  # any later failure in a row
    CHECK_PAUSED = auto()  # the worker answered, and said that it computes nothing now
    CHECK_SKIPPED = auto()  # the router lacked the means to make it, so it says nothing of the worker
    REQUEST_REFUSED = auto()  # a client's request could not connect
    WARMUP_STARTED = auto()
    DRAINED = auto()
    UNDRAINED = auto()


# An event that a state does not list leaves it as it is.
HEALTH_TRANSITIONS: dict[State, dict[Event, State]] = {
    "starting": {
        Event.WARMUP_STARTED: "warming",
        Event.CHECK_PASSED: "ready",
        Event.CHECK_PAUSED: "paused",
        # One failure is not enough, since a worker is often found just before it listens.
        Event.CHECK_FAILED_AGAIN: "down",
    },
    "warming": {
        Event.CHECK_PASSED: "ready",
        Event.CHECK_PAUSED: "paused",
        Event.CHECK_FAILED: "down",
        Event.CHECK_REFUSED: "down",
        Event.CHECK_FAILED_AGAIN: "down",
    },
    "ready": {
        # One slow answer may be a busy moment, but a refused connection is certain.
        Event.CHECK_REFUSED: "down",
        Event.CHECK_FAILED_AGAIN: "down",
        Event.REQUEST_REFUSED: "down",
        Event.CHECK_PAUSED: "paused",
    },
    "paused": {
        Event.WARMUP_STARTED: "warming",
        Event.CHECK_PASSED: "ready",
        Event.CHECK_REFUSED: "down",
        Event.CHECK_FAILED_AGAIN: "down",
    },
    "down": {
        Event.CHECK_PAUSED: "paused",
        Event.WARMUP_STARTED: "warming",
        Event.CHECK_PASSED: "ready",
    },
}

# By whether the worker is drained.
DRAIN_TRANSITIONS: dict[bool, dict[Event, bool]] = {
    False: {Event.DRAINED: True},
    True: {Event.UNDRAINED: False},
}

_ENDS_OF_A_CHECK = frozenset(event for event in Event if event.name.startswith("CHECK_"))


class Lifecycle:
    """Where one worker is in its life cycle. Only `handle` changes that.

    `presence` is what discovery says of the worker now, or None once it no longer lists it.
    """

    def __init__(self) -> None:
        self.state: State = "starting"
        self.drained = False
        self.probed = False  # whether a health check has ended, either way
        self.has_served = False  # whether it has ever been ready

    def handle(self, event: Event) -> None:
        self.state = HEALTH_TRANSITIONS[self.state].get(event, self.state)
        self.drained = DRAIN_TRANSITIONS[self.drained].get(event, self.drained)
        if event in _ENDS_OF_A_CHECK:
            self.probed = True
        if self.state == "ready":
            self.has_served = True

    def is_usable(self, presence: Presence | None) -> bool:
        """Whether the worker may be sent new requests."""
        return self.state == "ready" and not self.drained and presence is Presence.READY

    def can_serve(self, presence: Presence | None) -> bool:
        """Whether it could take new requests if it had to, as a terminating pod can for a while."""
        return self.state == "ready" and not self.drained and presence in (Presence.READY, Presence.TERMINATING)

    def is_draining(self, presence: Presence | None) -> bool:
        return self.drained or presence in (Presence.TERMINATING, Presence.STOPPING)

    def shown_state(self, presence: Presence | None) -> ShownState:
        """The one word that operators see."""
        if self.is_draining(presence):
            return "draining"
        if self.state == "ready" and not self.is_usable(presence):
            return "starting"
        return self.state
