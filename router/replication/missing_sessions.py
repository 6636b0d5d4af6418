"""Which of a router's sessions the stream in Redis may lack, and when to write them again. No I/O, and no clock."""

import math
from collections import OrderedDict
from collections.abc import Iterable

from ..scheduling.replicas import Replicas
from ..scheduling.sessions import REPUBLISH_SHARE, Binding, Sessions

SHARE_AFTER_S = 2.0  # by then a write has been read back, and routers that lost Redis have heard each other again
REST_AFTER_S = 5.0
BUSY_ENTRIES = 256  # if so many came back since the last round, other routers are still writing their shares


class MissingSessions:
    """A binding is missing from when it is written, or the stream has lost entries, until it is read from the stream.

    Every router knows every session, so each writes only its share of what stays missing. What no one has written a
    few seconds later, it writes too: a router may have died, or only this one may know the session.
    """

    def __init__(self, sessions: Sessions, replicas: Replicas) -> None:
        self._sessions = sessions
        self._replicas = replicas
        self._missing: OrderedDict[int, tuple[Binding, float]] = OrderedDict()  # by key, each with since when
        self._count_at_last_round = 0
        self._is_caught_up = False
        self._listening_since_s = math.inf

    def expect(self, bindings: Iterable[Binding], now_s: float) -> None:
        for binding in bindings:
            self._missing[binding.key] = binding, now_s
        while len(self._missing) > self._sessions.rules.limit:
            self._missing.popitem(last=False)

    def note_loss(self, now_s: float) -> None:
        """The stream has lost entries, and is about to be read from its start."""
        self.note_not_listening()
        self.expect(self._sessions.live(now_s), now_s)

    def note_not_listening(self) -> None:
        self._listening_since_s = math.inf

    def note_entry(self, stored: Binding) -> None:
        if stored.key not in self._missing:
            return
        expected, _ = self._missing[stored.key]
        # Not every use is published, and times are rounded.
        allowed_age_s = REPUBLISH_SHARE * self._sessions.rules.idle_s + 1
        if not expected.outranks(stored) and expected.used_s - stored.used_s <= allowed_age_s:
            del self._missing[stored.key]

    def note_page(self, is_last: bool, now_s: float) -> None:
        self._is_caught_up = is_last
        if is_last:
            self._listening_since_s = min(self._listening_since_s, now_s)

    def take_due(self, now_s: float) -> list[Binding]:
        """Call it about once a second. Nothing is due while the stream has unread entries."""
        others_are_writing = self._count_at_last_round - len(self._missing) >= BUSY_ENTRIES
        due = []
        if self._is_caught_up:
            for binding, since_s in self._missing.values():
                age_s = now_s - max(since_s, self._listening_since_s)
                is_ours = binding.key % len(self._replicas) == self._replicas.replica_index
                if (is_ours and age_s >= SHARE_AFTER_S) or (age_s >= REST_AFTER_S and not others_are_writing):
                    due.append(binding)
        for binding in due:
            del self._missing[binding.key]
        self._count_at_last_round = len(self._missing)
        return due
