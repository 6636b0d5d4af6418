"""Holds a request at the router until its worker can start it.

An engine serves its own queue first come, first served, and a request in it can go nowhere else. Here a request can
still change its worker, and a cheap one can pass a long one.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter

from msgspec import Struct

from worker.protocol.errors import RequestError

from ..config.limits import QueueLimits
from ..config.policy_names import DEFAULT_POLICY
from .cost import Candidate
from .placer import Decision, Placer, redirected
from .request import Priority, TokenizedRequest
from .traffic_split import Sample, TrafficSplit
from .worker_view import InFlightRequest, WorkerView

TICK_S = 0.05
STAGGER_S = 0.012  # long enough for one replica to learn of another's choice
STAGGER_STEPS = 4
LONG_PREFILL_S = 10 * STAGGER_S
AGEING = 10.0  # a request waits as if it had arrived later by this many times its own prefill
CLASS_S = 30.0  # and by this for each priority class below the first
PREFIX_WAIT_S = 10.0  # the longest wait for a cached prefix, beyond the time to compute it on a worker that has room
NO_WORKER_WAIT_S = 15.0
RESERVE_AFTER_S = 10.0  # past its due time
RECONSIDER_S = 0.25
RECONSIDERED_REQUESTS = 64  # in one pass
CONSIDERED_PER_WORKER = 16


class Placed(Struct):
    """A request that has left the queue, with its load reserved."""

    decision: Decision
    active: InFlightRequest
    sample: Sample | None


class QueueEntry:
    """`workers` gives those that may take the request now. `settle` is called once, with the outcome.

    Both are given the time.
    """

    __slots__ = (
        "arrival_s",
        "candidate",
        "decided_s",
        "due_s",
        "holds",
        "priority",
        "request",
        "settle",
        "split",
        "start_s",
        "stranded_s",
        "workers",
    )

    def __init__(
        self,
        request: TokenizedRequest,
        priority: Priority,
        workers: Callable[[float], Sequence[WorkerView]],
        settle: Callable[[Placed | RequestError, float], None],
        split: TrafficSplit | None = None,
    ) -> None:
        self.split = split
        self.holds = False  # whether its policy does
        self.request = request
        self.priority = priority
        self.workers = workers
        self.settle = settle
        self.arrival_s = self.due_s = self.decided_s = 0.0
        self.start_s: float | None = None  # when it may go, once it fits
        self.stranded_s: float | None = None  # since when no worker has been ready for it
        self.candidate: Candidate  # of the worker that it waits for


class HoldQueue:
    """The requests that wait at the router, each for the worker that is best for it now."""

    def __init__(self, placer: Placer, limits: QueueLimits, running: Mapping[str, int] | None = None) -> None:
        """`running` is a live count of each tenant's requests, held ones included."""
        self.limits = limits
        self._running = Counter[str]() if running is None else running
        self._placer = placer
        self._held: dict[QueueEntry, None] = {}
        self._held_s: dict[WorkerView, float] = {}  # the prefill that is held for each worker
        self._reserved_s: dict[WorkerView, float] = {}  # a request that is due after this may not have the worker
        self._next_start_s = math.inf
        self._fronts: dict[WorkerView, deque[QueueEntry]] = {}  # the first in line for each worker, as of the last pass

    def __len__(self) -> int:
        return len(self._held)

    def configure(self, limits: QueueLimits) -> None:
        self.limits = limits

    def submit(self, entry: QueueEntry, now_s: float) -> None:
        entry.arrival_s = now_s
        if not self._held:
            self._clear()
        if not self._place(entry, now_s):
            self._hold(entry, now_s)
        if len(self._held) > self.limits.size:
            held = Counter(each.request.traits.tenant for each in self._held)
            last = max(reversed(self._held), key=lambda t: (held[t.request.traits.tenant], t.priority, t.arrival_s))
            del self._held[last]
            last.settle(
                _refusal(f"the router's queue is full, at {self.limits.size} requests", 429, "queue_full"), now_s
            )

    def next_release_s(self, now_s: float) -> float:
        """When to call `release` while anything is held, besides whenever something changes."""
        return min(now_s + TICK_S, self._next_start_s)

    def withdraw(self, entry: QueueEntry) -> None:
        self._held.pop(entry, None)
        if not self._held:
            self._fronts = {}
            self._placer.replicas.note_reserved({})

    def release(self, now_s: float) -> None:
        """Sends each request that can start, the most due first. A long queue costs little more than a short one."""
        waiting = self._in_fair_order(sorted(self._held, key=attrgetter("due_s")))
        self._clear()
        ahead: Counter[WorkerView] = Counter()
        reconsidered = 0
        for entry in waiting:
            if now_s - entry.arrival_s > self.limits.wait_s:
                entry.settle(
                    _refusal(f"no worker had room within {self.limits.wait_s:g} s", 503, "queue_timeout"), now_s
                )
                continue
            if ahead[entry.candidate.worker] < CONSIDERED_PER_WORKER:
                stale = now_s - entry.decided_s >= RECONSIDER_S and reconsidered < RECONSIDERED_REQUESTS
                if stale:
                    reconsidered += 1
                if (stale or self._may_go(entry, now_s)) and self._place(entry, now_s):
                    continue
                if entry.stranded_s is None:
                    ahead[entry.candidate.worker] += 1
                    if entry.start_s is None:
                        self._fronts.setdefault(entry.candidate.worker, deque()).append(entry)
            self._hold(entry, now_s)
        self._placer.replicas.note_reserved(self._reserved_s)

    def release_fronts(self, now_s: float) -> None:
        """Between two passes over a long queue, gives freed room at once to the requests that were first in line."""
        for front in self._fronts.values():
            while front and (front[0] not in self._held or self._fits(front[0], front[0].candidate, now_s)):
                entry = front.popleft()
                if entry in self._held:
                    del self._held[entry]
                    worker = entry.candidate.worker
                    self._held_s[worker] = max(0.0, self._held_s.get(worker, 0.0) - entry.candidate.own_s)
                    if not self._place(entry, now_s):
                        self._hold(entry, now_s)
        if not self._held:
            self._fronts = {}

    def _clear(self) -> None:
        self._held = {}
        self._held_s = {}
        self._reserved_s = {}
        self._next_start_s = math.inf
        self._fronts = {}

    def _may_go(self, entry: QueueEntry, now_s: float) -> bool:
        return self._fits(entry, entry.candidate, now_s) and now_s >= (entry.start_s or 0.0)

    def _in_fair_order(self, entries: list[QueueEntry]) -> list[QueueEntry]:
        """The tenant with the fewest requests on workers goes next."""
        if len(self._running) < 2:
            return entries
        served = Counter(self._running)
        served.subtract(entry.request.traits.tenant for entry in entries)
        places = {}
        for entry in entries:
            served[entry.request.traits.tenant] += 1
            places[entry] = served[entry.request.traits.tenant]
        return sorted(entries, key=places.__getitem__)

    def _place(self, entry: QueueEntry, now_s: float) -> bool:
        """Chooses a worker, and settles the entry unless it must wait for that one."""
        try:
            workers = entry.workers(now_s)
        except RequestError as error:
            return self._strand(entry, error, now_s)
        decision = self._placer.decide(entry.request, workers, now_s, self._held_s, entry.split)
        entry.holds = self._placer.policies.holds(decision.policy) and bool(entry.request.prompts)
        entry.candidate = decision.chosen
        entry.decided_s = now_s
        entry.stranded_s = None
        entry.due_s = entry.arrival_s + AGEING * entry.candidate.own_s + CLASS_S * (entry.priority - Priority.STANDARD)
        if not self._fits(entry, entry.candidate, now_s):
            # A user's policy is asked again while the request waits, and never overruled.
            other = self._other_with_room(entry, decision, now_s) if decision.policy == DEFAULT_POLICY else None
            if other is None:
                entry.start_s = None
                return False
            entry.candidate = other
            decision = redirected(decision, other)
        entry.start_s = entry.start_s or now_s + self._stagger_s(entry, decision)
        if now_s < entry.start_s:
            return False
        sample = None
        if entry.split:
            sample = entry.split.note(entry.request, decision.candidates, decision.chosen, decision.home, now_s)
        entry.settle(Placed(decision, self._placer.dispatch(decision, now_s), sample), now_s)
        return True

    def _strand(self, entry: QueueEntry, error: RequestError, now_s: float) -> bool:
        """A held request outlasts a short time with no ready worker. A new one is refused, so it can go elsewhere."""
        if entry.holds and error.status == 503:
            entry.stranded_s = now_s if entry.stranded_s is None else entry.stranded_s
            entry.decided_s = now_s
            if now_s - entry.stranded_s < NO_WORKER_WAIT_S:
                return False
        entry.settle(error, now_s)
        return True

    def _other_with_room(self, entry: QueueEntry, decision: Decision, now_s: float) -> Candidate | None:
        """A worker that says it has room, once the request has waited for as long as the chosen one would save."""
        waited_s = now_s - entry.arrival_s
        unqueued_s = decision.chosen.cost_s - decision.chosen.queue_s
        usable = [
            candidate
            for candidate in decision.allowed
            if candidate.worker.headroom.reported
            and waited_s >= min(PREFIX_WAIT_S + candidate.own_s, candidate.cost_s - unqueued_s)
            and self._fits(entry, candidate, now_s)
        ]
        return min(usable, key=lambda candidate: candidate.cost_s, default=None)

    def _hold(self, entry: QueueEntry, now_s: float) -> None:
        """A request that is overdue keeps later ones from its worker, so that small ones cannot starve it."""
        worker = entry.candidate.worker
        self._held[entry] = None
        if entry.start_s and entry.start_s > now_s:
            self._next_start_s = min(self._next_start_s, entry.start_s)
            return
        entry.start_s = None
        self._held_s[worker] = self._held_s.get(worker, 0.0) + entry.candidate.own_s
        if now_s - entry.due_s > RESERVE_AFTER_S:
            self._reserved_s.setdefault(worker, entry.due_s)

    def _stagger_s(self, entry: QueueEntry, decision: Decision) -> float:
        """Replicas that see free room at one instant would all pick one worker, so long prefills are staggered."""
        replicas, chosen = self._placer.replicas, decision.chosen
        if len(replicas) == 1 or not _may_hold(entry, chosen) or chosen.own_s < LONG_PREFILL_S:
            return 0.0
        if not any(candidate.requests for candidate in decision.candidates):
            return 0.0
        return STAGGER_S * (1 + replicas.replica_index % STAGGER_STEPS)

    def _fits(self, entry: QueueEntry, candidate: Candidate, now_s: float) -> bool:
        request, worker = candidate.match.request, candidate.worker
        if not _may_hold(entry, candidate):
            return True
        if entry.due_s > min(self._reserved_s.get(worker, math.inf), worker.others.reserved_s):
            return False
        return worker.has_room(request, self._placer.expected_output_tokens(request)) and worker.has_short_queue(now_s)


def _may_hold(entry: QueueEntry, candidate: Candidate) -> bool:
    return entry.holds and candidate.worker.kv_cache.capacity_tokens > 0


def _refusal(message: str, status: int, code: str) -> RequestError:
    return RequestError(message, status=status, code=code, headers={"Retry-After": "5"})
