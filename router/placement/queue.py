"""Holds a job at the router until its worker can start it.

An engine serves its own queue first come, first served, and a request in it can go nowhere else. Here a job can
still change its worker, and a cheap one can pass a dear one.
"""

import math
from collections.abc import Callable, Sequence
from enum import IntEnum

from msgspec import Struct

from worker.protocol.errors import RequestError

from .job import Job
from .placer import Decision, Placer
from .view import Flight, WorkerView

TICK_S = 0.05  # how often to call `release` while anything is held, besides whenever something changes
AGEING = 10.0  # a job waits as if it had arrived later by this many times its own prefill
CLASS_S = 30.0  # and by this for each priority class below the first
BACKLOG_WORK = 4096  # prefill that a worker may have queued and still be sent more
RESERVE_AFTER_S = 10.0
RECONSIDER_S = 0.25
CONSIDERED_JOBS = 64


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


class Ticket:
    """`workers` gives those that may take the job now. `settle` is called once, with the outcome."""

    __slots__ = ("arrival_s", "decided_s", "decision", "due_s", "job", "priority", "settle", "workers")

    def __init__(
        self,
        job: Job,
        priority: Priority,
        workers: Callable[[], Sequence[WorkerView]],
        settle: Callable[[Placed | RequestError], None],
    ) -> None:
        self.job = job
        self.priority = priority
        self.workers = workers
        self.settle = settle
        self.arrival_s = self.due_s = 0.0
        self.decided_s = -math.inf
        self.decision: Decision | None = None


class HoldQueue:
    def __init__(self, placer: Placer, limits: QueueLimits) -> None:
        self._placer = placer
        self._limits = limits
        self._held: list[Ticket] = []

    def __len__(self) -> int:
        return len(self._held)

    def submit(self, ticket: Ticket, now_s: float) -> None:
        ticket.arrival_s = now_s
        if not self._decide(ticket, {}, now_s):
            return
        if not (self._placer.holds and ticket.job.prompts) or (not self._held and self._can_start(ticket, now_s)):
            self._dispatch(ticket, now_s)
            return
        self._held.append(ticket)
        self.release(now_s)
        if len(self._held) > self._limits.size:
            last = max(self._held, key=lambda each: (each.priority, each.arrival_s))
            self._held.remove(last)
            last.settle(_refusal(f"the router's queue is full, at {self._limits.size} requests", 429, "queue_full"))

    def withdraw(self, ticket: Ticket) -> None:
        if ticket in self._held:
            self._held.remove(ticket)

    def release(self, now_s: float) -> None:
        """Sends each job that can start, the most due first. One that is overdue keeps others from its worker."""
        held_s: dict[WorkerView, float] = {}
        reserved: set[WorkerView] = set()
        waiting, self._held = sorted(self._held, key=lambda ticket: ticket.due_s), []
        for ticket in waiting:
            if self._stays(ticket, held_s, reserved, now_s):
                assert ticket.decision is not None
                offer = ticket.decision.chosen
                held_s[offer.worker] = held_s.get(offer.worker, 0.0) + offer.match.work * offer.worker.token_s
                if now_s - ticket.due_s > RESERVE_AFTER_S:
                    reserved.add(offer.worker)
                self._held.append(ticket)

    def _stays(self, ticket: Ticket, held_s: dict[WorkerView, float], reserved: set[WorkerView], now_s: float) -> bool:
        def can_start() -> bool:
            assert ticket.decision is not None
            return ticket.decision.chosen.worker not in reserved and self._can_start(ticket, now_s)

        if now_s - ticket.arrival_s > self._limits.wait_s:
            ticket.settle(_refusal(f"no worker had room within {self._limits.wait_s:g} s", 503, "queue_timeout"))
            return False
        stale = now_s - ticket.decided_s >= RECONSIDER_S and len(self._held) < CONSIDERED_JOBS
        if not (stale or can_start() or ticket.arrival_s == now_s):
            return True
        if not self._decide(ticket, held_s, now_s):
            return False
        if not can_start():
            return True
        self._dispatch(ticket, now_s)
        return False

    def _decide(self, ticket: Ticket, held_s: dict[WorkerView, float], now_s: float) -> bool:
        try:
            workers = ticket.workers()
        except RequestError as error:
            ticket.settle(error)
            return False
        ticket.decision, ticket.decided_s = self._placer.decide(ticket.job, workers, now_s, held_s), now_s
        offer = ticket.decision.chosen
        own_s = offer.match.work * offer.worker.token_s
        ticket.due_s = ticket.arrival_s + AGEING * own_s + CLASS_S * (ticket.priority - Priority.STANDARD)
        return True

    def _can_start(self, ticket: Ticket, now_s: float) -> bool:
        assert ticket.decision is not None
        worker = ticket.decision.chosen.worker
        if worker.queued_s(now_s) > BACKLOG_WORK * worker.token_s:
            return False
        return not worker.lacking_tokens(ticket.job, self._placer.expected_output_tokens(ticket.job))

    def _dispatch(self, ticket: Ticket, now_s: float) -> None:
        assert ticket.decision is not None
        ticket.settle(Placed(ticket.decision, self._placer.dispatch(ticket.job, ticket.decision, now_s)))


def _refusal(message: str, status: int, code: str) -> RequestError:
    return RequestError(message, status=status, code=code, headers={"Retry-After": "5"})
