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
from .request import Priority, TokenizedRequest
from .residents import CacheDemand, Resident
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
    counted_on: str  # the id of the worker that it would take, if all had room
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
        if entry.returning and 2 * decision.best.match.tokens < entry.returning.prefix_tokens:
            self._note_return(entry, decision, now_s)  # it may wait long yet, and the eviction is known now
        if not (self._thrash.is_seen(decision, now_s) and self._may_pause(entry, decision)):
            self._end_pause(entry, now_s)
            return decision
        chosen = self._kept_place(entry, decision) or self._new_place(entry, decision, now_s)
        if chosen is None:
            return None
        self._end_pause(entry, now_s)
        return _kept_to(chosen, decision)

    def note_sent(self, entry: QueueEntry, decision: Decision, now_s: float) -> None:
        self._note_return(entry, decision, now_s)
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
        found: list[QueueEntry] = []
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

    def preview(self, request: TokenizedRequest, decision: Decision, now_s: float) -> tuple[Decision, bool]:
        """Where `steer` would send a request, and whether it would pause it first. It takes no place."""
        if not (self._thrash.is_seen(decision, now_s) and self._applies_to(request, decision)):
            return decision, False
        chosen = self._with_room(self._residents.find(request, now_s), decision, now_s)
        return (_kept_to(chosen, decision), False) if chosen else (decision, True)

    def paused_for_s(self, request_id: str, now_s: float) -> float | None:
        """None unless that request is paused now."""
        entry = next((entry for entry in self._paused if entry.request_id == request_id), None)
        return entry.paused_s + now_s - entry.paused_at_s if entry else None

    def _note_return(self, entry: QueueEntry, decision: Decision, now_s: float) -> None:
        """Once for each request. What a pause has cost it is no evidence of thrash."""
        if entry.returning and not (entry.is_counted or entry.paused_s or entry in self._paused):
            entry.is_counted = True
            self._thrash.note_return(entry.returning, decision, now_s)

    def _applies_to(self, request: TokenizedRequest, decision: Decision) -> bool:
        return (
            decision.policy == DEFAULT_POLICY
            and request.traits.priority != Priority.INTERACTIVE
            and len(request.prompts) == 1
            and self.limits.max_pause_s > 0
            and self._placer.replicas.knows_all_residents
        )

    def _may_pause(self, entry: QueueEntry, decision: Decision) -> bool:
        has_space = entry in self._paused or len(self._paused) < self.limits.size
        return entry.may_pause and has_space and self._applies_to(entry.request, decision)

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
        returning = None if entry in self._paused else entry.returning
        chosen = None if self._must_give_way(entry, decision) else self._with_room(returning, decision, now_s)
        if chosen is None and was_admitted:
            chosen = decision.chosen
        elif chosen is None and self._is_overdue(since_s, now_s):
            chosen = min(decision.permitted, key=lambda each: self._fullness(each, now_s))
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

    def _with_room(self, returning: Resident | None, decision: Decision, now_s: float) -> Candidate | None:
        """The worker of a conversation that is still cached; or else its session's; or else the cheapest."""
        home = _candidate_on(returning.worker, decision) if returning else None
        if returning and home and 2 * home.match.tokens > returning.prefix_tokens and self._may_stay(home, now_s):
            return home
        in_order = sorted(decision.permitted, key=lambda each: (each is not decision.chosen, each.cost_s))
        return next((each for each in in_order if self._fits(each, now_s)), None)

    def _may_stay(self, home: Candidate, now_s: float) -> bool:
        return self._fullness(home, now_s) <= RESIDENT_SHARE or self._fits(home, now_s)

    def _fits(self, candidate: Candidate, now_s: float) -> bool:
        return self._added_tokens(candidate) <= _room(self._residents.demands[candidate.worker], now_s)

    def _fullness(self, candidate: Candidate, now_s: float) -> float:
        """The share of its cache that would be wanted, with this request. 0 if its size is unknown."""
        demand = self._residents.demands[candidate.worker]
        wanted_tokens = demand.tokens(now_s) + self._added_tokens(candidate)
        return wanted_tokens / demand.capacity_tokens if demand.capacity_tokens > 0 else 0.0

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
                most_room = max(most_room, _room(demand, now_s))
                if now_s - demand.returned_s < LASTS_S:
                    self._thrash.prolong([worker], now_s)
        return most_room

    def _is_overdue(self, since_s: float, now_s: float) -> bool:
        return now_s - since_s >= min(self.limits.max_pause_s, self.limits.wait_s / 2)

    def _pause(self, entry: QueueEntry, decision: Decision, since_s: float, now_s: float) -> None:
        replicas = self._placer.replicas
        if before := self._paused.get(entry):
            replicas.count_paused(before.counted_on, -1, -before.tokens)
        else:
            self.pauses += 1
            self._paused_by_tenant[entry.tenant] += 1
            entry.paused_at_s = now_s
        workers = frozenset(candidate.worker for candidate in decision.permitted)
        tokens = max(0, min(map(self._added_tokens, decision.permitted)))
        self._paused[entry] = _Pause(since_s, workers, tokens, decision.chosen.worker.id, now_s)
        replicas.count_paused(decision.chosen.worker.id, 1, tokens)

    def _end_pause(self, entry: QueueEntry, now_s: float) -> None:
        """The request joins the ordinary queue as if it had just arrived."""
        if pause := self._paused.pop(entry, None):
            self._placer.replicas.count_paused(pause.counted_on, -1, -pause.tokens)
            entry.paused_s += now_s - entry.paused_at_s
            entry.arrival_s = now_s
            self._paused_by_tenant[entry.tenant] -= 1
            if not self._paused_by_tenant[entry.tenant]:
                del self._paused_by_tenant[entry.tenant]


def _room(demand: CacheDemand, now_s: float) -> float:
    """The largest new conversation that fits. Each must leave room for as much again, up to `MAX_GROWTH_SHARE`.

    Any fits on a worker that has no conversation, or whose size is unknown.
    """
    used_tokens = demand.tokens(now_s)
    if not used_tokens or demand.capacity_tokens <= 0:
        return math.inf
    free_tokens = ADMIT_SHARE * demand.capacity_tokens - used_tokens
    return max(free_tokens / 2, free_tokens - MAX_GROWTH_SHARE * demand.capacity_tokens)


def _kept_to(chosen: Candidate, decision: Decision) -> Decision:
    decision = replace(decision, allowed=[chosen])
    if chosen is decision.chosen:
        return decision
    if chosen.match.tokens and chosen.match.tokens == decision.best.match.tokens:
        return redirected(decision, chosen)
    return replace(decision, chosen=chosen, reason="cache_room")


def _candidate_on(worker: WorkerView, decision: Decision) -> Candidate | None:
    return next((candidate for candidate in decision.permitted if candidate.worker is worker), None)


def _key_of(entry: QueueEntry) -> int:
    """The same for a client's retry, on any router."""
    return entry.request.key
