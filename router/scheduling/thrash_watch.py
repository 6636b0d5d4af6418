"""Sees when a fleet evicts conversations just before they return, and spends much of its time computing them again."""

import math
from collections.abc import Iterable

from msgspec import Struct

from .placer import Decision
from .residents import Resident
from .worker_view import WorkerView

MEMORY_S = 10.0
MISSED_SHARE = 0.3  # of the prefill that quick returns should have been spared
WASTED_SHARE = 0.25  # of the workers' time. Below it they have time to spare, and a pause would only slow its client
LASTS_S = 60.0


class _Sums(Struct):
    """Seconds of prefill, for the conversations that returned to one worker lately."""

    due_s: float = 0.0
    missed_s: float = 0.0
    at_s: float = 0.0

    def fade(self, now_s: float) -> None:
        kept = math.exp((self.at_s - now_s) / MEMORY_S)
        self.due_s *= kept
        self.missed_s *= kept
        self.at_s = now_s


class ThrashWatch:
    """Only an exact index is evidence, since then it is the engine that has reported the eviction."""

    def __init__(self) -> None:
        self._sums: dict[WorkerView, _Sums] = {}
        self._until_s: dict[WorkerView, float] = {}

    def is_seen(self, decision: Decision, now_s: float) -> bool:
        if not self._until_s:
            return False
        if now_s < self._until_s.get(decision.chosen.worker, 0.0):
            return True
        self._until_s = {worker: until_s for worker, until_s in self._until_s.items() if now_s < until_s}
        return any(candidate.worker in self._until_s for candidate in decision.candidates)

    def prolong(self, workers: Iterable[WorkerView], now_s: float) -> None:
        """While admission works there is no thrash to see, though its cause is still there."""
        self._until_s |= dict.fromkeys(workers, now_s + LASTS_S)

    def note_return(self, resident: Resident, decision: Decision, now_s: float) -> None:
        """The conversation's next turn is being sent, or has lost its prefix while it waits."""
        home = resident.worker
        if home.kv_cache.quality != "exact" or all(each.worker is not home for each in decision.candidates):
            return
        match = decision.best.match
        held_tokens = min(resident.prefix_tokens, match.tokens + match.unusable_tokens)
        sums = self._sums.setdefault(home, _Sums(at_s=now_s))
        sums.fade(now_s)
        token_s = home.streamed_time.token_s or home.counted_time.token_s or home.token_s
        sums.due_s += token_s * resident.prefix_tokens
        if held_tokens < resident.prefix_tokens and not match.request.traits.skips_cache:
            sums.missed_s += token_s * (resident.prefix_tokens - held_tokens)
            self._judge([candidate.worker for candidate in decision.candidates], now_s)

    def _judge(self, workers: list[WorkerView], now_s: float) -> None:
        self._sums = {worker: sums for worker, sums in self._sums.items() if now_s - sums.at_s < LASTS_S}
        due_s = missed_s = 0.0
        for worker in workers:
            if sums := self._sums.get(worker):
                sums.fade(now_s)
                due_s += sums.due_s
                missed_s += sums.missed_s
        if missed_s >= MISSED_SHARE * due_s and missed_s >= WASTED_SHARE * MEMORY_S * len(workers):
            self.prolong(workers, now_s)
