"""Keeps requests from workers that pass their health checks, and do not serve.

A worker that fails, hangs or is a latency outlier is ejected, and after a cooldown one request probes it. One that says
it is busy rests. Either has little load, so without this it would draw more requests than any other.
"""

import math
from collections.abc import Sequence
from statistics import median_low

from msgspec import Struct

from .worker_view import InFlightRequest, WorkerView

FAULTS_TO_OPEN = 3  # in a row
FIRST_COOLDOWN_S, LONGEST_COOLDOWN_S = 2.0, 60.0
FIRST_REST_S, LONGEST_REST_S = 0.1, 5.0  # for a busy worker that names no time
LONGEST_RETRY_AFTER_S = 60.0
SHOWN_REST_S = 1.0
HANG_S, HANG_RATIO = 10.0, 4.0  # a client that gave up had waited this long, beyond so many times the prefill
OUTLIER_RATIO, OUTLIER_STEP_S, OUTLIER_TOKENS = 8.0, 0.1, 8


class Breaker(Struct):
    """A worker has one from its first fault until its next success."""

    faults: int = 0
    failures: int = 0  # in a row, also those that were not its fault
    suspected: set[InFlightRequest] = set()  # failures that have yet to be judged
    cooldown_s: float = 0.0  # 0 while it is closed
    until_s: float = 0.0
    probe: InFlightRequest | None = None

    def keeps_out(self, now_s: float) -> bool:
        """A failure may take a long reply elsewhere to judge, and the worker must not draw requests meanwhile."""
        is_likely_to_open = bool(self.suspected) and self.faults + len(self.suspected) >= FAULTS_TO_OPEN
        return self.probe is not None or now_s < self.until_s or is_likely_to_open


class Rest(Struct):
    """A worker has one from when it says that it is busy until it serves a request after the rest."""

    since_s: float
    until_s: float
    backoff_s: float


class Breakers:
    """The breakers and rests of all workers. `Verdicts` tells it which requests count as a worker's fault."""

    def __init__(self) -> None:
        self._by_worker: dict[WorkerView, Breaker] = {}
        self._rests: dict[WorkerView, Rest] = {}

    def keep(self, workers: Sequence[WorkerView]) -> None:
        self._by_worker = {worker: self._by_worker[worker] for worker in workers if worker in self._by_worker}
        self._rests = {worker: self._rests[worker] for worker in workers if worker in self._rests}

    def admitted(self, workers: list[WorkerView], now_s: float) -> list[WorkerView]:
        """When all are kept out, all are tried: a fault that every worker has is more likely the requests'."""
        if not (self._by_worker or self._rests):
            return workers
        sound = _without(workers, self._ejected(now_s)) or workers
        return _without(sound, self._resting(now_s)) or sound

    def open_to_requests(self, workers: list[WorkerView], now_s: float) -> list[WorkerView]:
        return _without(workers, self._ejected(now_s) | self._resting(now_s))

    def least_failing(self, workers: list[WorkerView]) -> list[WorkerView]:
        """For a retry. Several workers that fail alike must not use up its attempts while a sound one is left."""
        failures = [self._by_worker[worker].failures if worker in self._by_worker else 0 for worker in workers]
        fewest = min(failures)
        return [worker for worker, count in zip(workers, failures, strict=True) if count == fewest]

    def begin(self, active: InFlightRequest) -> None:
        breaker = self._by_worker.get(active.worker)
        if breaker and breaker.cooldown_s and not breaker.probe:
            breaker.probe = active

    def succeed(self, active: InFlightRequest, now_s: float) -> None:
        worker = active.worker
        breaker = self._by_worker.get(worker)
        if breaker and (not breaker.cooldown_s or breaker.probe is active):
            del self._by_worker[worker]
            worker.ejected = None
        rest = self._rests.get(worker)
        if rest and now_s >= rest.until_s:
            del self._rests[worker]
            worker.busy = None

    def rest(self, active: InFlightRequest, problem: str, asked_s: float | None, now_s: float) -> None:
        """The worker has said that it is busy, and perhaps for how long."""
        self.dismiss(active)
        rest = self._rests.get(active.worker)
        if rest is None:
            rest = self._rests[active.worker] = Rest(now_s, now_s, FIRST_REST_S)
        elif active.sent_s > rest.since_s:  # requests that were sent together say no more than one does
            rest.since_s = now_s
            rest.backoff_s = min(LONGEST_REST_S, 2 * rest.backoff_s)
        rest_s = min(asked_s, LONGEST_RETRY_AFTER_S) if asked_s and asked_s > 0 else rest.backoff_s
        rest.until_s = max(rest.until_s, now_s + rest_s)
        if rest_s >= SHOWN_REST_S:
            active.worker.busy = problem

    def suspect(self, active: InFlightRequest) -> None:
        """The request has failed there. `fail` or `dismiss` follows."""
        breaker = self._by_worker.setdefault(active.worker, Breaker())
        breaker.suspected.add(active)
        breaker.failures += 1

    def dismiss(self, active: InFlightRequest) -> None:
        """The request says nothing about its worker."""
        if breaker := self._by_worker.get(active.worker):
            breaker.suspected.discard(active)
            if breaker.probe is active:
                breaker.probe = None

    def fail(self, active: InFlightRequest, problem: str, now_s: float) -> bool:
        """True if this opened the breaker."""
        breaker = self._by_worker.setdefault(active.worker, Breaker())
        if active not in breaker.suspected:
            breaker.failures += 1
        breaker.suspected.discard(active)
        breaker.faults += 1
        opens = not breaker.cooldown_s and breaker.faults >= FAULTS_TO_OPEN
        if opens or breaker.probe is active:
            breaker.cooldown_s = min(LONGEST_COOLDOWN_S, 2 * breaker.cooldown_s or FIRST_COOLDOWN_S)
            breaker.until_s = now_s + breaker.cooldown_s
            breaker.probe = None
            active.worker.ejected = problem
        return opens

    def _ejected(self, now_s: float) -> set[WorkerView]:
        return {worker for worker, breaker in self._by_worker.items() if breaker.keeps_out(now_s)}

    def _resting(self, now_s: float) -> set[WorkerView]:
        return {worker for worker, rest in self._rests.items() if now_s < rest.until_s}


def _without(workers: list[WorkerView], excluded: set[WorkerView]) -> list[WorkerView]:
    """The same list if nothing is excluded, since a traffic split remembers its lists."""
    return [worker for worker in workers if worker not in excluded] if excluded else workers


def hung(active: InFlightRequest, now_s: float) -> bool:
    """Whether a stream that its client gave up on had waited far too long, while the worker answered nobody."""
    return active.request.traits.streamed and active.worker.answered_s < active.sent_s and is_overdue(active, now_s)


def is_overdue(active: InFlightRequest, now_s: float) -> bool:
    """Whether a stream's first token should have come long ago."""
    return now_s - active.sent_s > HANG_S + HANG_RATIO * active.worker.token_s * active.match.work


def is_latency_outlier(active: InFlightRequest, output_tokens: int, peers: Sequence[WorkerView], now_s: float) -> bool:
    """Notes the pace of a reply that has ended. True if it was far slower than most other workers'."""
    worker = active.worker
    if output_tokens < OUTLIER_TOKENS or active.first_token_s is None:
        return False
    # Other requests' prefill holds up a reply on a sound worker too, most of all in a burst.
    others_work = worker.total_work - active.work_before - active.match.work
    begun_s = (
        active.first_token_s if active.request.traits.streamed else active.sent_s + worker.token_s * active.match.work
    )
    step_s = max(0.0, now_s - begun_s - worker.token_s * others_work) / output_tokens
    worker.step_s = step_s if worker.step_s is None else worker.step_s + (step_s - worker.step_s) / 4
    if step_s < OUTLIER_STEP_S:
        return False
    others_s = [peer.step_s for peer in peers if peer is not worker and peer.step_s is not None]
    return step_s > OUTLIER_RATIO * median_low(others_s or [math.inf])
