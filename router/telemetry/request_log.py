"""The request log: a record of each recent request, and counters and miss attribution over all requests."""

import logging
import math
from bisect import bisect_left
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Sequence
from typing import Literal

from msgspec import Struct

from worker.protocol.errors import RequestError
from worker.protocol.stream_events import Usage

from ..scheduling.cost import Candidate
from ..scheduling.placer import Decision, Placer
from ..scheduling.policies import BASELINE_POLICIES
from ..scheduling.request import Priority
from .divergence import Divergence, Divergences
from .miss_attribution import Breakdown, MissAttribution, Prediction, break_down
from .trace_context import TraceContext

log = logging.getLogger("warmroute.gateway")

KEPT_REQUESTS = 4096
KEPT_CANDIDATES = 16
KEPT_FIRST_TOKENS = 1024
MANY_PROMPTS = 64
SECONDS_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 600, 1800, 3600, 7200)
OUTPUT_TOKEN_BUCKETS = (0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5)

Outcome = Literal["running", "served", "refused", "failed", "broken", "cancelled"]
UNSERVED = ("refused", "failed", "broken")
Split = Literal["split", "unsplit", "fallback"]


class Histogram:
    """A cheap histogram of seconds. prometheus_client's takes two locks and scans its buckets for each observation."""

    def __init__(self, bounds_s: tuple[float, ...]) -> None:
        self.bounds_s = bounds_s
        self.counts = [0] * (len(bounds_s) + 1)
        self.total_s = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(self.bounds_s, seconds)] += 1
        self.total_s += seconds


class CandidateRecord(Struct):
    """One worker's match and score for a request, as `/explain` shows them."""

    id: str
    cached_tokens: int
    confirmed_tokens: int
    host_tokens: int
    cost_s: float
    terms_s: dict[str, float]
    index: str
    in_flight: int
    copied_tokens: int = 0

    @classmethod
    def of(cls, candidate: Candidate) -> "CandidateRecord":
        match = candidate.match
        worker = candidate.worker
        # On a cache with room, that term only spreads new blocks over the fleet, as the weight of prefill does.
        eviction_s = 0.0 if worker.kv_cache.has_unused(match.request.tokens - match.tokens) else candidate.eviction_s
        terms_s = {
            "queue": candidate.queue_s,
            "prefill": candidate.prefill_s + (candidate.eviction_s - eviction_s),
            "decode": candidate.decode_s,
            "eviction": eviction_s,
        }
        if match.source or match.is_received:
            terms_s["transfer"] = match.transfer_s
        if leg := candidate.prefill_leg:
            terms_s["prefill_worker"] = leg.cost_s - leg.decode_s
        tokens = match.tokens, match.confirmed_tokens, match.host_tokens
        return cls(
            worker.id,
            *tokens,
            candidate.cost_s,
            terms_s,
            worker.kv_cache.quality,
            candidate.requests,
            match.copied_tokens,
        )


class Placement(Struct):
    """A decision, without any reference to the prompt or to live state."""

    chosen: str
    reason: str
    policy: str
    rendered: bool
    block_size: int
    prediction: Prediction
    workers: list[CandidateRecord]
    divergence: Divergence | None
    skips_cache: bool = False
    prefill_worker: str | None = None  # if `chosen` only decodes. The reason and the prediction are then of this one
    copied_from: str | None = None
    prefill_weight: float = 1.0
    prompts: int = 1


class Charge(Struct, frozen=True):
    """The tokens that a request is counted for."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    estimated: bool = False  # some are the router's own count, since the engine gave none


class Record(Struct):
    """What is kept of one request: times, counts and its placement, and nothing of its prompt."""

    id: str
    path: str
    model: str | None
    arrival_s: float
    tenant: str = ""
    trace: TraceContext | None = None
    streamed: bool = False
    names_session: bool = False  # the client named a session; false for affinity to a stored response
    rendered: bool = True  # false if it could only be matched on its text
    placement: Placement | None = None
    failed_on: list[str] = []
    resumed: int = 0  # how often its stream went on after a break
    outcome: Outcome = "running"
    own_fault: bool = False
    status: int | None = None
    error: str | None = None  # why it was not served
    max_tokens: float = math.inf
    held_s: float = 0.0  # in the router's queue
    paused_s: float = 0.0  # the part of that in which admission had paused its conversation
    first_byte_s: float | None = None  # since arrival, as is `duration_s`
    duration_s: float | None = None
    output_tokens: int | None = None
    breakdown: Breakdown | None = None
    known_model: str | None = None  # `model`, if the fleet serves it, or else what serves a request without one
    priority: Priority = Priority.STANDARD
    rate_limited: bool = False  # refused for one of its tenant's limits
    charge: Charge = Charge()
    split: Split | None = None  # if its model has prefill pools


class RequestLog:
    """Keeps the last `KEPT_REQUESTS` records, and the totals behind `/stats` and `/metrics`.

    Each of `watchers` is called with each record once it has ended. With `compares_prompts`, it looks for near misses.
    """

    def __init__(
        self, placer: Placer, watchers: Sequence[Callable[[Record], None]] = (), *, compares_prompts: bool = True
    ) -> None:
        self.watchers = watchers
        self.unrendered: Counter[str] = Counter()  # requests that could only be matched on their text, by path
        self._compares_prompts = compares_prompts
        self.misses = MissAttribution()
        self.divergences = Divergences()
        self.recent: OrderedDict[str, Record] = OrderedDict()
        self.outcomes: Counter[str] = Counter()
        self.latest: dict[Outcome, Record] = {}  # the last request that ended in each way
        self.reasons: Counter[str] = Counter()
        self.splits: Counter[str] = Counter()
        self.sessions_over_policy: Counter[str] = Counter()  # requests that a session placed, by baseline policy
        self.unqueued_priorities = 0  # requests with a priority, sent to a worker for which nothing is ever held
        self.large_batches = 0  # requests whose many prompts all went to one of several workers
        self.retries = 0
        self.resumed = 0
        self.own_faults = 0
        self.first_token = Histogram(SECONDS_BUCKETS)
        self.duration = Histogram(SECONDS_BUCKETS)
        self.held = Histogram(SECONDS_BUCKETS)  # time in the router's queue
        self.output_token = Histogram(OUTPUT_TOKEN_BUCKETS)
        self.output_tokens = 0
        self.first_tokens_s: deque[float] = deque(maxlen=KEPT_FIRST_TOKENS)  # the status page's `History` drains it
        self._placer = placer

    def open(self, record: Record) -> None:
        self.recent.pop(record.id, None)
        self.recent[record.id] = record
        if len(self.recent) > KEPT_REQUESTS:
            self.recent.popitem(last=False)

    def find(self, request_id: str) -> Record:
        """A reply's own `id` works too. Raises RequestError."""
        bare_id = request_id.removeprefix("chatcmpl-").removeprefix("cmpl-").removeprefix("msg_")
        record = self.recent.get(request_id) or self.recent.get(bare_id)
        if record is None:
            message = f"no recent request on this router has the id {request_id[:200]!r}"
            if (routers := len(self._placer.replicas)) > 1:
                message += f"; each of the fleet's {routers} routers knows only its own, so ask them all"
            raise RequestError(message, status=404)
        return record

    def describe(self, decision: Decision, *, remember: bool = False, every_worker: bool = False) -> Placement:
        """Turns a decision into plain data. With `remember`, later prompts are compared with this one."""
        if decision.prefill:
            placement = self.describe(decision.prefill, remember=remember, every_worker=every_worker)
            placement.prefill_worker = placement.chosen
            placement.chosen = decision.chosen.worker.id
            placement.workers += _candidate_records(decision, every_worker)
            return placement
        best, source = decision.best, decision.chosen.match.source
        worker, traits = decision.chosen.worker, decision.chosen.match.request.traits
        if remember and traits.priority != Priority.STANDARD:
            self.unqueued_priorities += not (worker.kv_cache.capacity_tokens or worker.max_concurrent)
        if remember and len(decision.chosen.match.request.prompts) >= MANY_PROMPTS and len(decision.candidates) > 1:
            self.large_batches += 1
        compare = self.divergences.record if remember else self.divergences.inspect
        divergence = None
        if self._compares_prompts:
            divergence = compare(best.match.request, best.worker.kv_cache.block_size, best.match.tokens)
        return Placement(
            chosen=decision.chosen.worker.id,
            reason=decision.reason,
            policy=decision.policy,
            rendered=decision.chosen.match.request.rendered,
            block_size=decision.chosen.worker.kv_cache.block_size,
            prediction=Prediction.of(decision, self._placer.once_cached_tokens(decision)),
            workers=_candidate_records(decision, every_worker),
            divergence=divergence,
            skips_cache=decision.chosen.match.request.traits.skips_cache,
            copied_from=source.id if source else None,
            prefill_weight=self._placer.prefill_weight.value,
            prompts=len(decision.chosen.match.request.prompts),
        )

    def close(self, record: Record, usage: Usage | None, now_s: float) -> None:
        record.duration_s = now_s - record.arrival_s
        self._count(record, usage or Usage())
        for watcher in self.watchers:
            watcher(record)

    def _note_session(self, policy: str) -> None:
        if policy not in self.sessions_over_policy:
            log.warning("requests name sessions, which overrule %s; for a plain baseline, add --no-sessions", policy)
        self.sessions_over_policy[policy] += 1

    def _count(self, record: Record, usage: Usage) -> None:
        assert record.duration_s is not None
        self.outcomes[record.outcome] += 1
        self.latest[record.outcome] = record
        self.retries += len(record.failed_on)
        self.resumed += record.resumed
        self.own_faults += record.own_fault
        if not record.rendered:
            self.unrendered[record.path] += 1
        placement = record.placement
        if placement is None:
            return
        self.reasons[placement.reason] += 1
        if record.split and placement.prediction.prompt_tokens:
            self.splits[record.split] += 1
        if placement.reason == "session" and placement.policy in BASELINE_POLICIES and record.names_session:
            self._note_session(placement.policy)
        self.held.observe(record.held_s)
        self.duration.observe(record.duration_s)
        if record.first_byte_s is None or not placement.prediction.prompt_tokens:
            return
        output_tokens = record.output_tokens or 0
        self.output_tokens += output_tokens
        if record.streamed:
            self.first_token.observe(record.first_byte_s)
            self.first_tokens_s.append(record.first_byte_s)
            if output_tokens > 1 and record.outcome == "served" and not record.resumed:
                self.output_token.observe((record.duration_s - record.first_byte_s) / (output_tokens - 1))
        record.breakdown = break_down(placement.prediction, usage.prompt_tokens, usage.cached_tokens)
        self.misses.add(
            placement.prediction, record.breakdown, self._placer.capacity_tokens, record.arrival_s + record.duration_s
        )


def _candidate_records(decision: Decision, every_worker: bool) -> list[CandidateRecord]:
    candidates = decision.candidates
    if len(candidates) > KEPT_CANDIDATES and not every_worker:
        cheapest = sorted(candidates, key=lambda candidate: candidate.cost_s)[:KEPT_CANDIDATES]
        distinct = {id(candidate): candidate for candidate in (decision.chosen, decision.best, *cheapest)}
        candidates = list(distinct.values())[:KEPT_CANDIDATES]
    return [CandidateRecord.of(candidate) for candidate in candidates]
