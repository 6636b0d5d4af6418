"""Sets aside workers that fail, hang or crawl while their health check passes, and probes them with one request."""

import math
from collections.abc import Sequence
from statistics import median_low

from msgspec import Struct

from .view import Flight, WorkerView

FAULTS_TO_OPEN = 3  # in a row
FIRST_REST_S, LONGEST_REST_S = 2.0, 60.0
HANG_S, HANG_RATIO = 10.0, 4.0  # a client that gave up had waited this long, beyond so many times the prefill
CRAWL_RATIO, CRAWL_STEP_S, CRAWL_TOKENS = 8.0, 0.1, 8


class Breaker(Struct):
    """A worker has one from its first fault until its next success."""

    faults: int = 0
    rest_s: float = 0.0  # 0 while it is closed
    until_s: float = 0.0
    probe: Flight | None = None


class Breakers:
    def __init__(self) -> None:
        self._by_worker: dict[WorkerView, Breaker] = {}

    def keep(self, workers: Sequence[WorkerView]) -> None:
        self._by_worker = {worker: self._by_worker[worker] for worker in workers if worker in self._by_worker}

    def admitted(self, workers: list[WorkerView], now_s: float) -> list[WorkerView]:
        """When all are set aside, all are tried: a fault that every worker has is more likely the requests'."""
        resting = {worker for worker, each in self._by_worker.items() if each.probe or now_s < each.until_s}
        return ([worker for worker in workers if worker not in resting] or workers) if resting else workers

    def begin(self, flight: Flight) -> None:
        breaker = self._by_worker.get(flight.worker)
        if breaker and breaker.rest_s and not breaker.probe:
            breaker.probe = flight

    def succeed(self, flight: Flight) -> None:
        breaker = self._by_worker.get(flight.worker)
        if breaker and (not breaker.rest_s or breaker.probe is flight):
            del self._by_worker[flight.worker]
            flight.worker.set_aside = None

    def dismiss(self, flight: Flight) -> None:
        """The request says nothing about its worker."""
        if (breaker := self._by_worker.get(flight.worker)) and breaker.probe is flight:
            breaker.probe = None

    def fail(self, flight: Flight, problem: str, now_s: float) -> bool:
        """True if this opened the breaker."""
        breaker = self._by_worker.setdefault(flight.worker, Breaker())
        breaker.faults += 1
        opens = not breaker.rest_s and breaker.faults >= FAULTS_TO_OPEN
        if opens or breaker.probe is flight:
            breaker.rest_s = min(LONGEST_REST_S, 2 * breaker.rest_s or FIRST_REST_S)
            breaker.until_s, breaker.probe = now_s + breaker.rest_s, None
            flight.worker.set_aside = problem
        return opens


def hung(flight: Flight, now_s: float) -> bool:
    """Whether a stream that its client gave up on had waited far too long, while the worker answered nobody."""
    worker = flight.worker
    patience_s = HANG_S + HANG_RATIO * worker.token_s * flight.match.work
    return flight.job.traits.streamed and worker.answered_s < flight.sent_s < now_s - patience_s


def crawled(flight: Flight, output_tokens: int, peers: Sequence[WorkerView], now_s: float) -> bool:
    """Notes the pace of a reply that has ended. True if it was far slower than most other workers'."""
    worker = flight.worker
    if output_tokens < CRAWL_TOKENS or flight.first_token_s is None:
        return False
    # Other requests' prefill holds up a reply on a sound worker too, most of all in a burst.
    others_work = worker.total_work - flight.work_mark - flight.match.work
    begun_s = flight.first_token_s if flight.job.traits.streamed else flight.sent_s + worker.token_s * flight.match.work
    step_s = max(0.0, now_s - begun_s - worker.token_s * others_work) / output_tokens
    worker.step_s = step_s if worker.step_s is None else worker.step_s + (step_s - worker.step_s) / 4
    if step_s < CRAWL_STEP_S:
        return False
    others_s = [peer.step_s for peer in peers if peer is not worker and peer.step_s is not None]
    return step_s > CRAWL_RATIO * median_low(others_s or [math.inf])
