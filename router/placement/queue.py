"""Holds a job at the router until its worker can start it.

An engine serves its own queue first come, first served, and a request in it can go nowhere else. Here a job can
still change its worker, and a cheap one can pass a dear one.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from operator import attrgetter

from msgspec import Struct

from worker.protocol.errors import RequestError

from .cost import Offer
from .job import Job
from .placer import Decision, Placer, redirected
from .policies import DEFAULT_POLICY
from .steering import Sample, Steering
from .view import Flight, WorkerView

TICK_S = 0.05
TURN_S = 0.012  # long enough for one replica to hear of another's choice
TURNS = 4
DEAR_S = 10 * TURN_S
AGEING = 10.0  # a job waits as if it had arrived later by this many times its own prefill
CLASS_S = 30.0  # and by this for each priority class below the first
PREFIX_WAIT_S = 10.0  # the longest wait for a cached prefix, beyond the time to compute it on a worker that has room
NO_WORKER_WAIT_S = 15.0
RESERVE_AFTER_S = 10.0  # past its due time
RECONSIDER_S = 0.25
RECONSIDERED_JOBS = 64  # in one pass
CONSIDERED_PER_WORKER = 16


class Priority(IntEnum):
    INTERACTIVE = 0
    STANDARD = 1
    BATCH = 2


class QueueLimits(Struct, frozen=True):
    size: int = 4096
    wait_s: float = 600.0


class Placed(Struct):
    decision: Decision
    flight: Flight
    sample: Sample | None


class Ticket:
    """`workers` gives those that may take the job now. `settle` is called once, with the outcome."""

    __slots__ = (
        "arrival_s",
        "decided_s",
        "due_s",
        "holds",
        "job",
        "offer",
        "priority",
        "settle",
        "steering",
        "stranded_s",
        "turn_s",
        "workers",
    )

    def __init__(
        self,
        job: Job,
        priority: Priority,
        workers: Callable[[], Sequence[WorkerView]],
        settle: Callable[[Placed | RequestError], None],
        steering: Steering | None = None,
    ) -> None:
        self.steering = steering
        self.holds = False  # whether its policy does
        self.job = job
        self.priority = priority
        self.workers = workers
        self.settle = settle
        self.arrival_s = self.due_s = self.decided_s = 0.0
        self.turn_s: float | None = None  # when it may go, once it fits
        self.stranded_s: float | None = None  # since when no worker has been ready for it
        self.offer: Offer  # of the worker that it waits for


class HoldQueue:
    def __init__(self, placer: Placer, limits: QueueLimits, running: Mapping[str, int] | None = None) -> None:
        """`running` is a live count of each tenant's requests, held ones included."""
        self.limits = limits
        self._running = Counter[str]() if running is None else running
        self._placer = placer
        self._held: dict[Ticket, None] = {}
        self._held_s: dict[WorkerView, float] = {}  # the prefill that is held for each worker
        self._reserved_s: dict[WorkerView, float] = {}  # a job that is due after this may not have the worker
        self._next_turn_s = math.inf
        self._fronts: dict[WorkerView, deque[Ticket]] = {}  # the first in line for each worker, as of the last pass

    def __len__(self) -> int:
        return len(self._held)

    def submit(self, ticket: Ticket, now_s: float) -> None:
        ticket.arrival_s = now_s
        if not self._held:
            self._held_s, self._reserved_s, self._next_turn_s = {}, {}, math.inf
        if not self._place(ticket, now_s):
            self._hold(ticket, now_s)
        if len(self._held) > self.limits.size:
            held = Counter(each.job.traits.tenant for each in self._held)
            last = max(reversed(self._held), key=lambda t: (held[t.job.traits.tenant], t.priority, t.arrival_s))
            del self._held[last]
            last.settle(_refusal(f"the router's queue is full, at {self.limits.size} requests", 429, "queue_full"))

    def next_release_s(self, now_s: float) -> float:
        """When to call `release` while anything is held, besides whenever something changes."""
        return min(now_s + TICK_S, self._next_turn_s)

    def withdraw(self, ticket: Ticket) -> None:
        self._held.pop(ticket, None)
        if not self._held:
            self._fronts = {}
            self._placer.replicas.note_reserved({})

    def release(self, now_s: float) -> None:
        """Sends each job that can start, the most due first. A long queue costs little more than a short one."""
        waiting = self._in_fair_order(sorted(self._held, key=attrgetter("due_s")))
        self._held, self._held_s, self._reserved_s, self._next_turn_s = {}, {}, {}, math.inf
        self._fronts = {}
        ahead: Counter[WorkerView] = Counter()
        reconsidered = 0
        for ticket in waiting:
            if now_s - ticket.arrival_s > self.limits.wait_s:
                ticket.settle(_refusal(f"no worker had room within {self.limits.wait_s:g} s", 503, "queue_timeout"))
                continue
            if ahead[ticket.offer.worker] < CONSIDERED_PER_WORKER:
                stale = now_s - ticket.decided_s >= RECONSIDER_S and reconsidered < RECONSIDERED_JOBS
                reconsidered += stale
                if (stale or self._may_go(ticket, now_s)) and self._place(ticket, now_s):
                    continue
                if ticket.stranded_s is None and ticket.turn_s is None:
                    self._fronts.setdefault(ticket.offer.worker, deque()).append(ticket)
                ahead[ticket.offer.worker] += ticket.stranded_s is None
            self._hold(ticket, now_s)
        self._placer.replicas.note_reserved(self._reserved_s)

    def release_fronts(self, now_s: float) -> None:
        """Between two passes over a long queue, gives freed room at once to the jobs that were first in line."""
        for front in self._fronts.values():
            while front and (front[0] not in self._held or self._fits(front[0], front[0].offer, now_s)):
                ticket = front.popleft()
                if ticket in self._held:
                    del self._held[ticket]
                    worker = ticket.offer.worker
                    self._held_s[worker] = max(0.0, self._held_s.get(worker, 0.0) - ticket.offer.own_s)
                    if not self._place(ticket, now_s):
                        self._hold(ticket, now_s)
        if not self._held:
            self._fronts = {}

    def _may_go(self, ticket: Ticket, now_s: float) -> bool:
        return self._fits(ticket, ticket.offer, now_s) and now_s >= (ticket.turn_s or 0.0)

    def _in_fair_order(self, tickets: list[Ticket]) -> list[Ticket]:
        """The tenant with the fewest requests on workers goes next."""
        if len(self._running) < 2:
            return tickets
        served = Counter(self._running)
        served.subtract(ticket.job.traits.tenant for ticket in tickets)
        places = {}
        for ticket in tickets:
            served[ticket.job.traits.tenant] += 1
            places[ticket] = served[ticket.job.traits.tenant]
        return sorted(tickets, key=places.__getitem__)

    def _place(self, ticket: Ticket, now_s: float) -> bool:
        """Chooses a worker, and settles the ticket unless it must wait for that one."""
        try:
            workers = ticket.workers()
        except RequestError as error:
            return self._strand(ticket, error, now_s)
        decision = self._placer.decide(ticket.job, workers, now_s, self._held_s, ticket.steering)
        ticket.holds = decision.policy == DEFAULT_POLICY and bool(ticket.job.prompts)
        ticket.offer, ticket.decided_s, ticket.stranded_s = decision.chosen, now_s, None
        ticket.due_s = ticket.arrival_s + AGEING * ticket.offer.own_s + CLASS_S * (ticket.priority - Priority.STANDARD)
        if not self._fits(ticket, ticket.offer, now_s):
            other = self._other_with_room(ticket, decision, now_s)
            if other is None:
                ticket.turn_s = None
                return False
            ticket.offer, decision = other, redirected(decision, other)
        ticket.turn_s = ticket.turn_s or now_s + self._turn_delay_s(ticket, decision)
        if now_s < ticket.turn_s:
            return False
        steering = ticket.steering
        sample = steering.note(ticket.job, decision.offers, decision.chosen, decision.home, now_s) if steering else None
        ticket.settle(Placed(decision, self._placer.dispatch(decision, now_s), sample))
        return True

    def _strand(self, ticket: Ticket, error: RequestError, now_s: float) -> bool:
        """A held job outlasts a short time with no ready worker. A new one is refused, so it can go elsewhere."""
        if ticket.holds and error.status == 503:
            ticket.stranded_s = now_s if ticket.stranded_s is None else ticket.stranded_s
            ticket.decided_s = now_s
            if now_s - ticket.stranded_s < NO_WORKER_WAIT_S:
                return False
        ticket.settle(error)
        return True

    def _other_with_room(self, ticket: Ticket, decision: Decision, now_s: float) -> Offer | None:
        """A worker that says it has room, once the job has waited for as long as the chosen one would save."""
        waited_s, unqueued_s = now_s - ticket.arrival_s, decision.chosen.cost_s - decision.chosen.queue_s
        usable = [
            offer
            for offer in decision.allowed
            if offer.worker.headroom.reported
            and waited_s >= min(PREFIX_WAIT_S + offer.own_s, offer.cost_s - unqueued_s)
            and self._fits(ticket, offer, now_s)
        ]
        return min(usable, key=lambda offer: offer.cost_s, default=None)

    def _hold(self, ticket: Ticket, now_s: float) -> None:
        """A job that is overdue keeps later ones from its worker, so that small ones cannot starve it."""
        worker = ticket.offer.worker
        self._held[ticket] = None
        if ticket.turn_s and ticket.turn_s > now_s:
            self._next_turn_s = min(self._next_turn_s, ticket.turn_s)
            return
        ticket.turn_s = None
        self._held_s[worker] = self._held_s.get(worker, 0.0) + ticket.offer.own_s
        if now_s - ticket.due_s > RESERVE_AFTER_S:
            self._reserved_s.setdefault(worker, ticket.due_s)

    def _turn_delay_s(self, ticket: Ticket, decision: Decision) -> float:
        """Replicas that see a burst or free room at one instant would all pick one worker, so dear jobs take turns."""
        replicas, chosen = self._placer.replicas, decision.chosen
        if len(replicas) == 1 or not _may_hold(ticket, chosen) or chosen.own_s < DEAR_S:
            return 0.0
        return TURN_S * (1 + replicas.seat % TURNS) if any(offer.requests for offer in decision.offers) else 0.0

    def _fits(self, ticket: Ticket, offer: Offer, now_s: float) -> bool:
        job, worker = offer.match.job, offer.worker
        if not _may_hold(ticket, offer):
            return True
        if ticket.due_s > min(self._reserved_s.get(worker, math.inf), worker.others.reserved_s):
            return False
        return worker.has_room(job, self._placer.expected_output_tokens(job)) and worker.has_short_queue(now_s)


def _may_hold(ticket: Ticket, offer: Offer) -> bool:
    return ticket.holds and offer.worker.holdings.capacity_tokens > 0


def _refusal(message: str, status: int, code: str) -> RequestError:
    return RequestError(message, status=status, code=code, headers={"Retry-After": "5"})
