"""Circuit breakers. They eject a worker that fails, hangs or is a latency outlier, though its health check passes.

After a cooldown, one request probes it.
"""

import math
from collections.abc import Sequence
from statistics import median_low

from msgspec import Struct

from .worker_view import InFlightRequest, WorkerView

FAULTS_TO_OPEN = 3  # in a row
FIRST_COOLDOWN_S, LONGEST_COOLDOWN_S = 2.0, 60.0
HANG_S, HANG_RATIO = 10.0, 4.0  # a client that gave up had waited this long, beyond so many times the prefill
OUTLIER_RATIO, OUTLIER_STEP_S, OUTLIER_TOKENS = 8.0, 0.1, 8


class Breaker(Struct):
    """A worker has one from its first fault until its next success."""

    faults: int = 0
    cooldown_s: float = 0.0  # 0 while it is closed
    until_s: float = 0.0
    probe: InFlightRequest | None = None


class Breakers:
    """The breakers of all workers. `Verdicts` tells it which requests count as a worker's fault."""

    def __init__(self) -> None:
        self._by_worker: dict[WorkerView, Breaker] = {}

    def keep(self, workers: Sequence[WorkerView]) -> None:
        self._by_worker = {worker: self._by_worker[worker] for worker in workers if worker in self._by_worker}

    def admitted(self, workers: list[WorkerView], now_s: float) -> list[WorkerView]:
        """When all are ejected, all are tried: a fault that every worker has is more likely the requests'."""
        cooling = {worker for worker, each in self._by_worker.items() if each.probe or now_s < each.until_s}
        return ([worker for worker in workers if worker not in cooling] or workers) if cooling else workers

    def begin(self, active: InFlightRequest) -> None:
        breaker = self._by_worker.get(active.worker)
        if breaker and breaker.cooldown_s and not breaker.probe:
            breaker.probe = active

    def succeed(self, active: InFlightRequest) -> None:
        breaker = self._by_worker.get(active.worker)
        if breaker and (not breaker.cooldown_s or breaker.probe is active):
            del self._by_worker[active.worker]
            active.worker.ejected = None

    def dismiss(self, active: InFlightRequest) -> None:
        """The request says nothing about its worker."""
        if (breaker := self._by_worker.get(active.worker)) and breaker.probe is active:
            breaker.probe = None

    def fail(self, active: InFlightRequest, problem: str, now_s: float) -> bool:
        """True if this opened the breaker."""
        breaker = self._by_worker.setdefault(active.worker, Breaker())
        breaker.faults += 1
        opens = not breaker.cooldown_s and breaker.faults >= FAULTS_TO_OPEN
        if opens or breaker.probe is active:
            breaker.cooldown_s = min(LONGEST_COOLDOWN_S, 2 * breaker.cooldown_s or FIRST_COOLDOWN_S)
            breaker.until_s = now_s + breaker.cooldown_s
            breaker.probe = None
            active.worker.ejected = problem
        return opens


def hung(active: InFlightRequest, now_s: float) -> bool:
    """Whether a stream that its client gave up on had waited far too long, while the worker answered nobody."""
    worker = active.worker
    patience_s = HANG_S + HANG_RATIO * worker.token_s * active.match.work
    return active.request.traits.streamed and worker.answered_s < active.sent_s < now_s - patience_s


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
