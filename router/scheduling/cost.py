"""The cost of sending a request to each worker, in seconds."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from .kv_cache import APPROXIMATE_CAPACITY_TOKENS, Match
from .prefill_weight import LOWEST_WEIGHT
from .worker_view import DECODE_STEPS, WorkerView

STALL_SHARE = 0.45  # of a prefill, for the streams that it stalls on a worker with the fleet's mean number of requests
EVICTION_SHARE = 0.5  # of the weighted prefill at most, for the blocks that it evicts
COPY_EVICTION = 0.5  # a copied token evicts too. This is its weight beside a computed one's
FAN_OUT_DECODE_STEPS = 40  # further ones for a prompt that many share, which any worker serves as well
ROOM_WORK = 185_000  # the wait for KV to come free, as tokens of prefill: about five seconds on an H100


class Candidate(Struct):
    """What one worker holds of a request, and what sending it there would cost."""

    worker: WorkerView
    match: Match
    requests: int  # in flight there, from every sender
    queue_s: float  # waiting: for the prefill that is ahead of it, and for KV
    prefill_s: float  # this request's own, weighted up, and what it costs those that it delays
    decode_s: float
    eviction_s: float
    cost_s: float  # their sum, with the match's transfer and any prefill leg
    prefill_leg: "Candidate | None" = None  # if this worker would only decode

    # With `cost_s`, the next seven are what `warmroute.Candidate` promises a user's policy.

    @property
    def id(self) -> str:
        return self.worker.id

    @property
    def cached_tokens(self) -> int:
        return self.match.tokens

    @property
    def in_flight(self) -> int:
        return self.requests

    @property
    def pending_tokens(self) -> int:
        return self.worker.pending_tokens()

    @property
    def active_tokens(self) -> int:
        return self.worker.kv_tokens_with(self.match.request)

    @property
    def waiting(self) -> int:
        return self.worker.reported.waiting

    @property
    def kv_usage(self) -> float:
        load = self.worker.reported
        capacity_tokens = self.worker.kv_cache.capacity_tokens
        return max(0.0, 1 - load.free_tokens / capacity_tokens) if capacity_tokens and load.running else 0.0

    @property
    def own_s(self) -> float:
        """The request's prefill as a clock would show it."""
        return self.match.work * self.worker.token_s


class ScoringContext(Struct):
    """What a score depends on, beyond the request and the workers."""

    now_s: float
    unshared: float  # scales the work that a worker has beyond the least that any has
    prefill_weight: float
    output_tokens: int  # expected
    held_s: Mapping[WorkerView, float]  # the prefill of the requests that are held for each worker, ahead of this one


def score(workers: Sequence[WorkerView], matches: list[Match], context: ScoringContext) -> list[Candidate]:
    now_s = context.now_s
    least_work = min(match.work for match in matches)
    turnovers = [_turnover(worker, now_s) for worker in workers]
    mean_turnover = sum(turnovers) / len(turnovers)
    decode_steps = DECODE_STEPS + FAN_OUT_DECODE_STEPS * (1 - context.unshared)
    usual_requests = mean_requests(workers) + 1
    weight = context.prefill_weight
    copy_weight = _copy_weight(workers, matches, weight) if context.unshared < 1 else weight
    candidates = []
    for worker, match, turnover in zip(workers, matches, turnovers, strict=True):
        token_s = worker.token_s
        extra_work = context.unshared * (match.work - least_work)
        own_s = token_s * (least_work + extra_work)
        weighted_s = token_s * (weight * least_work + copy_weight * extra_work)
        pressure = turnover / (turnover + mean_turnover) if turnover else 0.0
        queue_s = worker.queued_s(now_s) + context.held_s.get(worker, 0.0)
        if not worker.has_room(match.request, context.output_tokens):
            queue_s += token_s * ROOM_WORK
        stall_s = own_s * STALL_SHARE * worker.requests / usual_requests
        returning_turns = worker.hits.per_s(now_s) * own_s  # they are bound to this worker, and each waits for half
        prefill_s = weighted_s + stall_s + returning_turns * own_s / 2
        eviction_s = (weighted_s + token_s * COPY_EVICTION * match.copied_tokens) * EVICTION_SHARE * pressure
        decode_s = decode_steps * token_s * worker.step_work
        cost_s = queue_s + prefill_s + decode_s + eviction_s + match.transfer_s
        candidates.append(Candidate(worker, match, worker.requests, queue_s, prefill_s, decode_s, eviction_s, cost_s))
    return candidates


def mean_requests(workers: Sequence[WorkerView]) -> float:
    return sum([worker.requests for worker in workers]) / len(workers)


def _copy_weight(workers: Sequence[WorkerView], matches: list[Match], weight: float) -> float:
    """One more copy of a shared prefix delays nobody while most workers are idle.

    A prefix that is still being computed keeps the whole weight, since a second copy would be ready no sooner.
    """
    if max(match.confirmed_tokens for match in matches) < max(match.tokens for match in matches):
        return weight
    busy_share = sum(worker.requests > 0 for worker in workers) / len(workers)
    return LOWEST_WEIGHT + (weight - LOWEST_WEIGHT) * busy_share


def _turnover(worker: WorkerView, now_s: float) -> float:
    kv_cache = worker.kv_cache
    capacity_tokens = kv_cache.capacity_tokens + kv_cache.host_capacity_tokens
    return kv_cache.inflow.at(now_s) / (capacity_tokens or APPROXIMATE_CAPACITY_TOKENS)
