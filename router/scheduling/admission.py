"""Keeps only as many conversations running as the caches hold, once they have been seen to thrash.

When more run than fit, LRU evicts each just before it returns, and nearly every turn is computed whole. So those that
do not fit are paused at the router, and the others keep hitting.
"""

import math
from collections import Counter
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from ..config.limits import QueueLimits
from ..config.policy_names import DEFAULT_POLICY
from .cost import Candidate
from .placer import Decision, Placer, redirected
from .queue_entry import QueueEntry
from .replicas import Paused
from .request import Priority
from .residents import Resident
from .thrash_watch import LASTS_S, ThrashWatch
from .worker_view import WorkerView

RESIDENT_SHARE = 1.0  # of a cache, up to which a conversation keeps its place
ADMIT_SHARE = 0.95  # up to which another is let in, less its own share, which is left for growth
MAX_GROWTH_SHARE = 0.1
SCAN_S = 0.25
RECONSIDER_S = 5.0
RECONSIDERED_REQUESTS = 64  # in one scan
SIZE_WEIGHT = 10.0  # a conversation waits as if it had been paused later by this many times its own prefill


class _Pause(Struct):
    """Why a request waits, and for what."""

    since_s: float  # when its conversation was first paused on this turn
    workers: frozenset[WorkerView]
    tokens: int  # that it needs, on the worker where that is least
    decided_s: float


class Admission:
    """The paused requests. The queue shows it each decision, and takes back those that may go on."""

    def __init__(self, placer: Placer, limits: QueueLimits, running: Mapping[str, int]) -> None:
        """`running` is a live count of each tenant's requests, held ones included."""
        self.limits = limits
        self.pauses = 0
        self.next_scan_s = 0.0
        self._placer = placer
        self._residents = placer.replicas.residents
        self._running = running
        self._thrash = ThrashWatch()
        self._paused: dict[QueueEntry, _Pause] = {}
        self._paused_by_tenant: Counter[str] = Counter()
        self._first_in_line: dict[WorkerView, QueueEntry] = {}  # as of the last scan

    def __len__(self) -> int:
        return len(self._paused)

    def __contains__(self, entry: QueueEntry) -> bool:
        return entry in self._paused

    def steer(self, entry: QueueEntry, decision: Decision, now_s: float) -> Decision | None:
        """The decision, kept to a worker whose cache has room for the conversation. None if the request is paused."""
        if not entry.is_recognised and len(entry.request.prompts) == 1:
            entry.is_recognised = True
            entry.returning = self._residents.take_returning(entry.request, now_s)
        if not (self._thrash.is_seen(decision, now_s) and self._may_pause(entry, decision)):
            self._end_pause(entry, now_s)
            return decision
        chosen = self._kept_place(entry, decision) or self._new_place(entry, decision, now_s)
        if chosen is None:
            return None
        self._end_pause(entry, now_s)
        decision = replace(decision, allowed=[chosen])
        return decision if chosen is decision.chosen else redirected(decision, chosen)

    def note_sent(self, entry: QueueEntry, decision: Decision, now_s: float) -> None:
        if entry.returning and not entry.paused_s:
            self._thrash.note_return(entry.returning, decision, now_s)
        self._placer.replicas.pause_clocks.stop(_key_of(entry))
        self.discard(entry, now_s)

    def discard(self, entry: QueueEntry, now_s: float) -> None:
        """The request has left the queue, for whatever reason."""
        self._end_pause(entry, now_s)
        if entry.has_place:
            entry.has_place = False
            self._residents.remove(_key_of(entry))

    def resumable(self, now_s: float) -> list[QueueEntry]:
        """The paused requests that are worth another decision, in the order of their turns."""
        if not self._paused or now_s < self.next_scan_s:
            return []
        self.next_scan_s = now_s + SCAN_S
        self._residents.expire(now_s)
        self._first_in_line = {}
        rooms: dict[frozenset[WorkerView], float] = {}
        found = []
        for entry in sorted(self._paused, key=self._turn):
            pause = self._paused[entry]
            if pause.workers not in rooms:
                rooms[pause.workers] = self._survey(entry, pause.workers, now_s)
            fits = pause.tokens <= rooms[pause.workers]
            if fits:
                rooms[pause.workers] -= pause.tokens
            is_stale = now_s - pause.decided_s >= RECONSIDER_S and len(found) < RECONSIDERED_REQUESTS
            if fits or is_stale or self._is_overdue(pause.since_s, now_s):
                found.append(entry)
        return found

    def would_pause(self, entry: QueueEntry, decision: Decision, now_s: float) -> bool:
        """For a new conversation. It changes nothing."""
        if not (self._thrash.is_seen(decision, now_s) and self._may_pause(entry, decision)):
            return False
        return not any(self._fits(candidate, now_s, is_resident=False) for candidate in decision.allowed)

    def _may_pause(self, entry: QueueEntry, decision: Decision) -> bool:
        return (
            decision.policy == DEFAULT_POLICY
            and entry.may_pause
            and entry.priority != Priority.INTERACTIVE
            and len(entry.request.prompts) == 1
            and self.limits.max_pause_s > 0
            and (entry in self._paused or len(self._paused) < self.limits.size)
            and self._placer.replicas.knows_all_residents
        )

    def _kept_place(self, entry: QueueEntry, decision: Decision) -> Candidate | None:
        """Where the request has been admitted already, while it waits for that worker."""
        place = self._residents.get(_key_of(entry)) if entry.has_place else None
        return _candidate_on(place.worker, decision) if place else None

    def _new_place(self, entry: QueueEntry, decision: Decision, now_s: float) -> Candidate | None:
        """Admits the request, or else pauses it."""
        key = _key_of(entry)
        was_admitted = entry.has_place
        if was_admitted:  # its place has lapsed, or that worker has gone
            self.discard(entry, now_s)
        clocks = self._placer.replicas.pause_clocks
        since_s = clocks.since_s(key, entry.arrival_s)
        chosen = None if self._must_give_way(entry, decision) else self._with_room(entry, decision, now_s)
        if chosen is None and was_admitted:
            chosen = decision.chosen
        elif chosen is None and self._is_overdue(since_s, now_s):
            chosen = min(decision.allowed, key=lambda each: self._fullness(each, now_s))
        if chosen is None:
            clocks.start(key, since_s)
            self._pause(entry, decision, since_s, now_s)
            return None
        entry.has_place = True
        reservation = chosen.worker.reservation(
            chosen.match.request, self._placer.expected_output_tokens(entry.request)
        )
        self._residents.add(Resident(key, chosen.worker, reservation, 0, now_s))
        return chosen

    def _with_room(self, entry: QueueEntry, decision: Decision, now_s: float) -> Candidate | None:
        returning = entry.returning
        if returning and entry not in self._paused:
            home = _candidate_on(returning.worker, decision)
            is_cached = home is not None and 2 * home.match.tokens > returning.prefix_tokens
            if home and is_cached and self._fits(home, now_s, is_resident=True):
                return home
        by_cost = sorted(decision.allowed, key=lambda each: each.cost_s)
        return next((each for each in by_cost if self._fits(each, now_s, is_resident=False)), None)

    def _fits(self, candidate: Candidate, now_s: float, *, is_resident: bool) -> bool:
        """It always does on a worker that has no conversation, or whose size is unknown."""
        demand = self._residents.demands.get(candidate.worker)
        if demand is None or demand.capacity_tokens <= 0:
            return True
        used_tokens = demand.tokens(now_s)
        added_tokens = self._added_tokens(candidate)
        if is_resident:
            return not used_tokens or used_tokens + added_tokens <= RESIDENT_SHARE * demand.capacity_tokens
        return not used_tokens or added_tokens <= _room(used_tokens, demand.capacity_tokens)

    def _fullness(self, candidate: Candidate, now_s: float) -> float:
        demand = self._residents.demands[candidate.worker]
        return (demand.tokens(now_s) + self._added_tokens(candidate)) / demand.capacity_tokens

    def _added_tokens(self, candidate: Candidate) -> int:
        request = candidate.match.request
        wanted = candidate.worker.reservation(request, self._placer.expected_output_tokens(request))
        return self._residents.demands[candidate.worker].added_tokens(wanted)

    def _must_give_way(self, entry: QueueEntry, decision: Decision) -> bool:
        """To a paused request of a higher class, or of a tenant that has far fewer conversations running."""
        first = self._first_in_line.get(decision.chosen.worker)
        if first is None or first not in self._paused:
            return False
        if first.tenant == entry.tenant:
            return first.priority < entry.priority
        return self._conversations_of(entry.tenant) > 2 * self._conversations_of(first.tenant) + 2

    def _conversations_of(self, tenant: str) -> int:
        return self._running.get(tenant, 0) - self._paused_by_tenant[tenant] + self._residents.by_tenant[tenant]

    def _turn(self, entry: QueueEntry) -> tuple[int, Priority, float]:
        due_s = self._paused[entry].since_s + SIZE_WEIGHT * entry.candidate.own_s
        return self._conversations_of(entry.tenant), entry.priority, due_s

    def _survey(self, first: QueueEntry, workers: frozenset[WorkerView], now_s: float) -> float:
        """Notes who is first in line for these workers, and returns the most room that one of them has."""
        most_room = 0.0
        for worker in workers:
            self._first_in_line.setdefault(worker, first)
            if demand := self._residents.demands.get(worker):
                used_tokens = demand.tokens(now_s)
                most_room = max(most_room, _room(used_tokens, demand.capacity_tokens) if used_tokens else math.inf)
                if now_s - demand.returned_s < LASTS_S:
                    self._thrash.prolong([worker], now_s)
        return most_room

    def _is_overdue(self, since_s: float, now_s: float) -> bool:
        return now_s - since_s >= min(self.limits.max_pause_s, self.limits.wait_s / 2)

    def _pause(self, entry: QueueEntry, decision: Decision, since_s: float, now_s: float) -> None:
        if entry not in self._paused:
            self.pauses += 1
            self._paused_by_tenant[entry.tenant] += 1
            entry.paused_at_s = now_s
        workers = frozenset(candidate.worker for candidate in decision.allowed)
        tokens = max(0, min(map(self._added_tokens, decision.allowed)))
        self._count(tokens - (self._paused[entry].tokens if entry in self._paused else 0), entry not in self._paused)
        self._paused[entry] = _Pause(since_s, workers, tokens, now_s)

    def _count(self, tokens: int, conversations: int) -> None:
        replicas = self._placer.replicas
        before = replicas.paused.get(replicas.id, Paused())
        replicas.paused[replicas.id] = Paused(before.conversations + conversations, before.tokens + tokens)

    def _end_pause(self, entry: QueueEntry, now_s: float) -> None:
        """The request joins the ordinary queue as if it had just arrived."""
        if pause := self._paused.pop(entry, None):
            self._count(-pause.tokens, -1)
            entry.paused_s += now_s - entry.paused_at_s
            entry.arrival_s = now_s
            self._paused_by_tenant[entry.tenant] -= 1
            if not self._paused_by_tenant[entry.tenant]:
                del self._paused_by_tenant[entry.tenant]


def _room(used_tokens: float, capacity_tokens: int) -> float:
    """The largest new conversation that fits. Each must leave room for as much again, up to `MAX_GROWTH_SHARE`."""
    free_tokens = ADMIT_SHARE * capacity_tokens - used_tokens
    return max(free_tokens / 2, free_tokens - MAX_GROWTH_SHARE * capacity_tokens)


def _candidate_on(worker: WorkerView, decision: Decision) -> Candidate | None:
    return next((candidate for candidate in decision.allowed if candidate.worker is worker), None)


def _key_of(entry: QueueEntry) -> int:
    """The same for a client's retry, on any router."""
    return entry.request.key
