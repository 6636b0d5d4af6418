"""Holds a request at the router until its worker can start it.

An engine serves its own queue first come, first served, and a request in it can go nowhere else. Here a request can
still change its worker, and a cheap one can pass a long one.
"""

import logging
import math
from collections import Counter, deque
from collections.abc import Mapping

from worker.protocol.errors import RequestError

from ..config.limits import QueueLimits
from ..config.policy_names import DEFAULT_POLICY
from .cost import Candidate
from .fairness import Fairness
from .placer import Decision, Placer, redirected
from .queue_entry import Placed, QueueEntry
from .request import Priority
from .waiting import Waiting
from .worker_view import WorkerView

__all__ = ["HoldQueue", "Placed", "QueueEntry"]

log = logging.getLogger("warmroute.gateway")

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


class HoldQueue:
    """The requests that wait at the router, each for the worker that is best for it now."""

    def __init__(self, placer: Placer, limits: QueueLimits, running: Mapping[str, int] | None = None) -> None:
        """`running` is a live count of each tenant's requests, held ones included."""
        self.limits = limits
        self._placer = placer
        self._waiting = Waiting()
        self._fairness = Fairness(self._waiting, {} if running is None else running)
        self._held_s: dict[WorkerView, float] = {}  # the prefill that is held for each worker
        self._reserved_s: dict[WorkerView, float] = {}  # a request that is due after this may not have the worker
        self._next_start_s = math.inf
        self._fronts: dict[WorkerView, deque[QueueEntry]] = {}  # the first in line for each worker, as of the last pass
        self._reconsidered = 0  # in the present release

    def __len__(self) -> int:
        return len(self._waiting)

    def configure(self, limits: QueueLimits) -> None:
        self.limits = limits

    def submit(self, entry: QueueEntry, now_s: float) -> None:
        entry.arrival_s = now_s
        if not self._waiting:
            self._clear()
        self._fairness.rank_arrival(entry)
        if outcome := self._choose(entry, now_s):
            entry.settle(outcome, now_s)
            return
        self._waiting.put(entry)
        if len(self._waiting) > self.limits.size:
            error = _refusal(f"the router's queue is full, at {self.limits.size} requests", 429, "queue_full")
            self._settle(self._waiting.first_to_drop(), error, now_s)
        if entry in self._waiting:
            self._hold(entry, now_s)

    def next_release_s(self, now_s: float) -> float:
        """When to call `release` while anything is held, besides whenever something changes."""
        return min(now_s + TICK_S, self._next_start_s)

    def withdraw(self, entry: QueueEntry) -> None:
        self._waiting.discard(entry)
        if not self._waiting:
            self._fronts = {}
            self._placer.replicas.note_reserved({})

    def release(self, now_s: float) -> None:
        """Sends each request that can start, in a fair order. A long queue costs no more than a short one."""
        wait_s = self.limits.wait_s
        while self._waiting and now_s - self._waiting.oldest().arrival_s > wait_s:
            error = _refusal(f"no worker had room within {wait_s:g} s", 503, "queue_timeout")
            self._settle(self._waiting.oldest(), error, now_s)
        self._reconsidered = 0
        while self._pass(now_s):
            pass
        self._placer.replicas.note_reserved(self._reserved_s)

    def release_fronts(self, now_s: float) -> None:
        """Between two passes over a long queue, gives freed room at once to the requests that were first in line."""
        for front in self._fronts.values():
            while front and (front[0] not in self._waiting or self._fits(front[0], front[0].candidate, now_s)):
                entry = front.popleft()
                if entry in self._waiting:
                    worker = entry.candidate.worker
                    self._held_s[worker] = max(0.0, self._held_s.get(worker, 0.0) - entry.candidate.own_s)
                    if not self._place(entry, now_s):
                        self._hold(entry, now_s)
        if not self._waiting:
            self._fronts = {}

    def _pass(self, now_s: float) -> bool:
        """Considers the front of every lane. True if one has moved up so far that those behind it may go too."""
        self._clear()
        fronts = self._waiting.fronts(CONSIDERED_PER_WORKER)
        long_lanes = {front.entries[-1]: front for front in fronts if front.rest_work is not None}
        ahead: Counter[WorkerView] = Counter()
        for entry in self._fairness.in_order([entry for front in fronts for entry in front.entries]):
            if entry in self._waiting:
                self._consider(entry, ahead, now_s)
            if front := long_lanes.get(entry):
                worker = front.key.worker
                self._held_s[worker] = self._held_s.get(worker, 0.0) + (front.rest_work or 0.0) * worker.token_s
        return not all(self._waiting.is_in_lane(last, front.key) for last, front in long_lanes.items())

    def _consider(self, entry: QueueEntry, ahead: Counter[WorkerView], now_s: float) -> None:
        """`ahead` counts the requests that this pass has left waiting for each worker."""
        if ahead[entry.candidate.worker] < CONSIDERED_PER_WORKER:
            stale = now_s - entry.decided_s >= RECONSIDER_S and self._reconsidered < RECONSIDERED_REQUESTS
            if stale:
                self._reconsidered += 1
            if (stale or self._may_go(entry, now_s)) and self._place(entry, now_s):
                return
            if entry.stranded_s is None:
                ahead[entry.candidate.worker] += 1
                if entry.start_s is None:
                    self._fronts.setdefault(entry.candidate.worker, deque()).append(entry)
        self._hold(entry, now_s)

    def _clear(self) -> None:
        self._held_s = {}
        self._reserved_s = {}
        self._next_start_s = math.inf
        self._fronts = {}
        self._fairness.clear()

    def _may_go(self, entry: QueueEntry, now_s: float) -> bool:
        return self._fits(entry, entry.candidate, now_s) and now_s >= (entry.start_s or 0.0)

    def _settle(self, entry: QueueEntry, outcome: Placed | RequestError, now_s: float) -> None:
        self._waiting.discard(entry)
        entry.settle(outcome, now_s)

    def _place(self, entry: QueueEntry, now_s: float) -> bool:
        """Chooses again for a held request, and settles it unless it must go on waiting."""
        try:
            outcome = self._choose(entry, now_s)
        except Exception:  # it would come back on every pass, and keep the requests behind it waiting
            log.exception("a held request could not be placed")
            outcome = RequestError("the router failed to place this request", status=500, code="internal_error")
        if outcome is None:
            self._waiting.put(entry)
            return False
        self._settle(entry, outcome, now_s)
        return True

    def _choose(self, entry: QueueEntry, now_s: float) -> Placed | RequestError | None:
        """Chooses a worker, and reserves the load there. None if the request must wait for that one."""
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
                return None
            entry.candidate = other
            decision = redirected(decision, other)
        entry.start_s = entry.start_s or now_s + self._stagger_s(entry, decision)
        if now_s < entry.start_s:
            return None
        sample = None
        if entry.split:
            sample = entry.split.note(entry.request, decision.candidates, decision.chosen, decision.home, now_s)
        self._fairness.note_turn(entry, now_s)
        return Placed(decision, self._placer.dispatch(decision, now_s), sample)

    def _strand(self, entry: QueueEntry, error: RequestError, now_s: float) -> RequestError | None:
        """A held request outlasts a short time with no ready worker. A new one is refused, so it can go elsewhere."""
        if entry.holds and error.status == 503:
            entry.stranded_s = now_s if entry.stranded_s is None else entry.stranded_s
            entry.decided_s = now_s
            if now_s - entry.stranded_s < NO_WORKER_WAIT_S:
                return None
        return error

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
        if entry.start_s and entry.start_s > now_s:
            self._next_start_s = min(self._next_start_s, entry.start_s)
            return
        entry.start_s = None
        self._held_s[worker] = self._held_s.get(worker, 0.0) + entry.candidate.own_s
        if now_s - entry.due_s > RESERVE_AFTER_S:
            self._reserved_s.setdefault(worker, entry.due_s)
        if entry.stranded_s is None and not _yields_to_peer(entry, worker):
            self._fairness.keep_room(entry)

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
        if entry.due_s > self._reserved_s.get(worker, math.inf) or _yields_to_peer(entry, worker):
            return False
        if not self._fairness.allows(entry, worker):
            return False
        return worker.has_room(request, self._placer.expected_output_tokens(request)) and worker.has_short_queue(now_s)


def _may_hold(entry: QueueEntry, candidate: Candidate) -> bool:
    return entry.holds and candidate.worker.kv_cache.capacity_tokens > 0


def _yields_to_peer(entry: QueueEntry, worker: WorkerView) -> bool:
    """Another router has an older request that is overdue. One that overtakes a backlog here overtakes it there too."""
    return entry.due_s > worker.others.reserved_s and not entry.overtakes


def _refusal(message: str, status: int, code: str) -> RequestError:
    return RequestError(message, status=status, code=code, headers={"Retry-After": "5"})
