"""Holds a request at the router until its worker can start it.

An engine serves its own queue first come, first served, and a request in it can go nowhere else. Here a request can
still change its worker, and a cheap one can pass a long one.
"""

import logging
import math
from collections import deque
from collections.abc import Iterable, Mapping

from worker.protocol.errors import RequestError, own_fault

from ..config.limits import QueueLimits
from ..config.policy_names import DEFAULT_POLICY
from .admission import Admission
from .cost import Candidate
from .fairness import Fairness
from .placer import Decision, Placer, redirected
from .queue_entry import Placed, QueueEntry
from .request import Priority
from .traffic_split import TrafficSplit
from .waiting import Front, LaneKey, Waiting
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
RECONSIDER_S = 0.25  # how often a held request's worker is chosen again
RECONSIDER_SHARE = 0.25  # or after this share of its wait so far, if it is overdue or not first in line
LATEST_RECONSIDER_S = 2.0
RECONSIDERED_REQUESTS = 64  # in one release
FRONT = 16  # the requests that a pass considers for each worker


class HoldQueue:
    """The requests that wait at the router, each for the worker that is best for it now."""

    def __init__(self, placer: Placer, limits: QueueLimits, running: Mapping[str, int] | None = None) -> None:
        """`running` is a live count of each tenant's requests, held ones included."""
        self.limits = limits
        self._placer = placer
        self._waiting = Waiting()
        running = {} if running is None else running
        self.admission = Admission(placer, limits, running)
        self._fairness = Fairness(self._waiting, running)
        self._held_s: dict[WorkerView, float] = {}  # the prefill that is held for each worker
        self._reserved_s: dict[WorkerView, float] = {}  # a request that is due after this may not have the worker
        self._next_start_s = math.inf
        self._fronts: dict[WorkerView, deque[QueueEntry]] = {}  # the first in line for each worker, as of the last pass
        self._reconsidered = 0  # in the present release
        self._searched: dict[LaneKey, tuple[int, float]] = {}  # its worker's requests at the last search, and when

    def __len__(self) -> int:
        return len(self._waiting) + len(self.admission)

    def configure(self, limits: QueueLimits) -> None:
        self.limits = self.admission.limits = limits

    def submit(self, entry: QueueEntry, now_s: float) -> None:
        entry.arrival_s = now_s
        if not self._waiting:
            self._clear()
        self._fairness.rank_arrival(entry)
        if outcome := self._choose(entry, now_s):
            self._settle(entry, outcome, now_s)
            return
        if entry in self.admission:
            return
        self._waiting.put(entry)
        if len(self._waiting) > self.limits.size:
            error = _refusal(f"the router's queue is full, at {self.limits.size} requests", 429, "queue_full")
            self._settle(self._waiting.first_to_drop(), error, now_s)
        if entry in self._waiting:
            self._hold(entry, now_s)

    def next_release_s(self, now_s: float) -> float:
        """When to call `release` while anything is held, besides whenever something changes."""
        if not self._waiting:
            return max(now_s + TICK_S, self.admission.next_scan_s)
        return min(now_s + TICK_S, self._next_start_s)

    def withdraw(self, entry: QueueEntry, now_s: float) -> None:
        self.admission.discard(entry, now_s)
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
        for entry in self.admission.resumable(now_s):
            self._fairness.rank_arrival(entry)
            if not self._place(entry, now_s):
                self._hold(entry, now_s)
        self._placer.replicas.note_reserved(self._reserved_s)

    def release_fronts(self, now_s: float) -> None:
        """Between two passes over a long queue, gives freed room at once to the requests that were first in line."""
        for front in self._fronts.values():
            while front and (front[0] not in self._waiting or self._fits(front[0], front[0].candidate, now_s)):
                entry = front.popleft()
                if entry in self._waiting:
                    self._count_held(entry.candidate, -1)
                    if not self._place(entry, now_s):
                        self._hold(entry, now_s)
        if not self._waiting:
            self._fronts = {}

    def _pass(self, now_s: float) -> bool:
        """Considers the front of every lane. True if one has run out, so that another pass must look further.

        Nothing passes an overdue request. So while every worker has a line, those behind one can go nowhere.
        """
        self._clear()
        all_busy = self._waiting.count_workers() >= len(self._placer.workers)
        fronts = self._waiting.fronts(lambda first: 1 if all_busy and _is_overdue(first, now_s) else FRONT)
        cut_short = {front.entries[-1]: front for front in fronts if front.rest_work is not None}
        unchanged = self._unchanged(cut_short.values(), now_s)
        positions: dict[WorkerView, int] = {}  # how many requests this pass has left waiting for each worker
        run_out: set[WorkerView] = set()  # who is next for these is not among the fronts
        for entry in self._fairness.in_order([entry for front in fronts for entry in front.entries]):
            worker = entry.candidate.worker
            position = positions.get(worker, 0)
            if worker in run_out:
                continue
            if position and entry in unchanged:
                self._count_held(entry.candidate, 1)
                self._line_up(entry, positions)
            elif position >= FRONT:
                self._hold(entry, now_s)
            else:
                if not self._consider(entry, position, now_s):
                    self._hold(entry, now_s)
                    self._line_up(entry, positions)
                if entry in cut_short and not self._waiting.is_in_lane(entry, cut_short[entry].key):
                    run_out.add(worker)
        for key, _, rest_work in cut_short.values():
            self._add_held(key.worker, (rest_work or 0.0) * key.worker.token_s)
        return bool(run_out)

    def _unchanged(self, fronts: Iterable[Front], now_s: float) -> set[QueueEntry]:
        """Those behind the first of a lane that was searched a moment ago, if its worker has no more room than then."""
        searched = {}
        entries: set[QueueEntry] = set()
        for front in fronts:
            worker = front.key.worker
            requests, searched_s = self._searched.get(front.key, (0, -math.inf))
            if worker.requests == requests and worker.answered_s <= searched_s and now_s < searched_s + RECONSIDER_S:
                entries.update(front.entries[1:])
            else:
                searched_s = now_s
            searched[front.key] = worker.requests, searched_s
        self._searched = searched
        return entries

    def _consider(self, entry: QueueEntry, position: int, now_s: float) -> bool:
        """True if the request has left the queue."""
        if entry not in self._waiting:
            return True
        if self._reconsidered < RECONSIDERED_REQUESTS and _is_stale(entry, position, now_s):
            self._reconsidered += 1
            return self._place(entry, now_s)
        return self._may_go(entry, now_s) and self._place(entry, now_s)

    def _line_up(self, entry: QueueEntry, positions: dict[WorkerView, int]) -> None:
        worker = entry.candidate.worker
        if entry.stranded_s is None:
            positions[worker] = positions.get(worker, 0) + 1
            if entry.start_s is None:
                if worker not in self._fronts:
                    self._fronts[worker] = deque()
                self._fronts[worker].append(entry)

    def _count_held(self, candidate: Candidate, sign: int) -> None:
        self._add_held(candidate.worker, sign * candidate.own_s)
        if candidate.prefill_leg:
            self._count_held(candidate.prefill_leg, sign)

    def _add_held(self, worker: WorkerView, seconds: float) -> None:
        held_s = self._held_s.get(worker, 0.0) + seconds
        self._held_s[worker] = held_s if held_s > 0 else 0.0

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
        self.admission.discard(entry, now_s)
        entry.settle(outcome, now_s)

    def _place(self, entry: QueueEntry, now_s: float) -> bool:
        """Chooses again for a held request, and settles or pauses it. False if it must go on waiting."""
        try:
            outcome = self._choose(entry, now_s)
        except Exception:  # it would come back on every pass, and keep the requests behind it waiting
            log.exception("a held request could not be placed")
            outcome = own_fault()
        if outcome is None and entry in self.admission:
            self._waiting.discard(entry)
            return True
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
        prefillers = entry.prefillers(now_s) if entry.prefillers else None
        cheapest = self._placer.decide(entry.request, workers, now_s, self._held_s, entry.split, prefillers=prefillers)
        decision = self.admission.steer(entry, cheapest, now_s)
        entry.holds = self._placer.policies.holds(cheapest.policy) and bool(entry.request.prompts)
        entry.candidate = (decision or cheapest).chosen
        entry.decided_s = now_s
        entry.stranded_s = None
        if decision is None:
            entry.start_s = None
            return None
        own_s = (entry.candidate.prefill_leg or entry.candidate).own_s
        entry.due_s = entry.arrival_s + AGEING * own_s + CLASS_S * (entry.priority - Priority.STANDARD)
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
        self._fairness.note_turn(entry, now_s)
        self.admission.note_sent(entry, decision, now_s)
        placed = self._reserve(entry, decision, entry.split, now_s)
        if prefillers and decision.prefill:
            placed.prefill = self._reserve(entry, decision.prefill, prefillers.split, now_s, is_prefill_leg=True)
        return placed

    def _reserve(
        self,
        entry: QueueEntry,
        decision: Decision,
        split: TrafficSplit | None,
        now_s: float,
        is_prefill_leg: bool = False,
    ) -> Placed:
        sample = (
            split.note(entry.request, decision.candidates, decision.chosen, decision.home, now_s) if split else None
        )
        if sample and sample.kind and (is_prefill_leg or decision.prefill):
            sample.kind += " prefill" if is_prefill_leg else " decode"
        return Placed(decision, self._placer.dispatch(decision, now_s, is_prefill_leg=is_prefill_leg), sample)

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
            if (candidate.worker.headroom.reported or candidate.worker.max_concurrent)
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
        self._count_held(entry.candidate, 1)
        if _is_overdue(entry, now_s):
            self._reserved_s.setdefault(worker, entry.due_s)
            if entry.candidate.prefill_leg:
                self._reserved_s.setdefault(entry.candidate.prefill_leg.worker, entry.due_s)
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
        """Both legs of a split request go together, so that nothing waits between them."""
        if candidate.prefill_leg and not self._fits(entry, candidate.prefill_leg, now_s):
            return False
        request, worker = candidate.match.request, candidate.worker
        if not (_may_hold(entry, candidate) or worker.max_concurrent):
            return True
        if entry.due_s > self._reserved_s.get(worker, math.inf) or _yields_to_peer(entry, worker):
            return False
        if not self._fairness.allows(entry, worker):
            return False
        if not _may_hold(entry, candidate):
            return not worker.is_full
        return worker.has_room(request, self._placer.expected_output_tokens(request)) and worker.has_short_queue(now_s)


def _may_hold(entry: QueueEntry, candidate: Candidate) -> bool:
    return entry.holds and candidate.worker.kv_cache.capacity_tokens > 0


def _is_overdue(entry: QueueEntry, now_s: float) -> bool:
    return now_s - entry.due_s > RESERVE_AFTER_S


def _is_stale(entry: QueueEntry, position: int, now_s: float) -> bool:
    """Whether to choose its worker again. The longer a request has waited, the less a moment's delay matters."""
    since_s = now_s - entry.decided_s
    if since_s < RECONSIDER_S:
        return False
    if entry.stranded_s is not None or not (position or _is_overdue(entry, now_s)):
        return True
    return since_s >= min(RECONSIDER_SHARE * (now_s - entry.arrival_s), LATEST_RECONSIDER_S)


def _yields_to_peer(entry: QueueEntry, worker: WorkerView) -> bool:
    """Another router has an older request that is overdue. One that overtakes a backlog here overtakes it there too."""
    return entry.due_s > worker.others.reserved_s and not entry.overtakes


def _refusal(message: str, status: int, code: str) -> RequestError:
    return RequestError(message, status=status, code=code, headers={"Retry-After": "5"})
