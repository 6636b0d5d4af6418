"""The cost of sending a job to each worker, in seconds."""

from collections.abc import Sequence

from msgspec import Struct

from .holdings import APPROXIMATE_CAPACITY_TOKENS, Match
from .view import WorkerView

# A second of prefill also delays every request behind it, and is done again elsewhere when its blocks are evicted.
PREFILL_WEIGHT = 16.0
EVICTION_WEIGHT = 8.0
DECODE_STEPS = 20  # how many steps of the worker's decode load count against it
CONTEXT_TOKEN_WORK = 1 / 628  # reading one token of context in a decode step, as a share of computing a token


class Offer(Struct):
    """What one worker holds of a job, and what sending it there would cost."""

    worker: WorkerView
    match: Match
    queue_s: float  # prefill already queued there
    prefill_s: float  # this job's own, weighted up
    decode_s: float
    eviction_s: float

    @property
    def cost_s(self) -> float:
        return self.queue_s + self.prefill_s + self.decode_s + self.eviction_s


def price(workers: Sequence[WorkerView], matches: list[Match], opening_share: float, now_s: float) -> list[Offer]:
    """`opening_share` scales the work that a worker has beyond the least that any has."""
    least_work = min(match.work for match in matches)
    turnovers = [_turnover(worker, now_s) for worker in workers]
    mean_turnover = sum(turnovers) / len(turnovers)
    offers = []
    for worker, match, turnover in zip(workers, matches, turnovers, strict=True):
        work_s = worker.token_s * (least_work + opening_share * (match.work - least_work))
        step_s = worker.token_s * (worker.in_flight + CONTEXT_TOKEN_WORK * worker.context_tokens)
        pressure = turnover / (turnover + mean_turnover) if turnover else 0.0
        offers.append(
            Offer(
                worker,
                match,
                queue_s=worker.queued_s(now_s),
                prefill_s=PREFILL_WEIGHT * work_s,
                decode_s=DECODE_STEPS * step_s,
                eviction_s=EVICTION_WEIGHT * work_s * pressure,
            )
        )
    return offers


def _turnover(worker: WorkerView, now_s: float) -> float:
    holdings = worker.holdings
    capacity_tokens = holdings.capacity_tokens + holdings.host_capacity_tokens
    return holdings.inflow_tokens(now_s) / (capacity_tokens or APPROXIMATE_CAPACITY_TOKENS)
