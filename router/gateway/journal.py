"""What happened to requests: the recent ones singly, and all of them in the ledger and the counters."""

import logging
from bisect import bisect_left
from collections import Counter, OrderedDict, deque
from collections.abc import Callable

from msgspec import Struct

from ..placement.cost import Offer
from ..placement.divergence import Divergence, Divergences
from ..placement.ledger import Account, Ledger, Outlook, account
from ..placement.placer import Decision, Placer
from ..placement.policies import BASELINE_POLICIES
from .usage import Usage

log = logging.getLogger("warmroute.gateway")

KEPT_REQUESTS = 4096
KEPT_OFFERS = 16
KEPT_FIRST_TOKENS = 1024
SECONDS_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)
OUTPUT_TOKEN_BUCKETS = (0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5)


class Histogram:
    """Prometheus's own takes two locks and scans its buckets, several times for each request."""

    def __init__(self, bounds_s: tuple[float, ...]) -> None:
        self.bounds_s = bounds_s
        self.counts = [0] * (len(bounds_s) + 1)
        self.total_s = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(self.bounds_s, seconds)] += 1
        self.total_s += seconds


class WorkerOffer(Struct):
    id: str
    cached_tokens: int
    confirmed_tokens: int
    host_tokens: int
    cost_s: float
    terms_s: dict[str, float]
    index: str
    in_flight: int

    @classmethod
    def of(cls, offer: Offer) -> "WorkerOffer":
        match, worker = offer.match, offer.worker
        terms_s = {
            "queue": offer.queue_s,
            "prefill": offer.prefill_s,
            "decode": offer.decode_s,
            "eviction": offer.eviction_s,
        }
        tokens = match.tokens, match.confirmed_tokens, match.host_tokens
        return cls(worker.id, *tokens, offer.cost_s, terms_s, worker.holdings.quality, offer.requests)


class Placement(Struct):
    """A decision, without any reference to the prompt or to live state."""

    chosen: str
    reason: str
    policy: str
    rendered: bool
    block_size: int
    outlook: Outlook
    workers: list[WorkerOffer]
    divergence: Divergence | None
    skips_cache: bool = False


class Record(Struct):
    id: str
    path: str
    model: str | None
    arrival_s: float
    tenant: str = ""
    traceparent: str = ""
    streamed: bool = False
    names_session: bool = False  # and not a stored response, which must go where it is
    pins: list[str] = []  # those that follow their senders, and that its prompt starts with
    placement: Placement | None = None
    failed_on: list[str] = []
    resumed: int = 0  # how often its stream went on after a break
    outcome: str = "running"  # then: served, refused, failed, broken or cancelled
    status: int | None = None
    held_s: float = 0.0  # in the router's queue
    first_byte_s: float | None = None  # since arrival, as is `duration_s`
    duration_s: float | None = None
    output_tokens: int | None = None
    account: Account | None = None


class Journal:
    def __init__(self, placer: Placer) -> None:
        self.ledger = Ledger()
        self.divergences = Divergences()
        self.recent: OrderedDict[str, Record] = OrderedDict()
        self.outcomes: Counter[str] = Counter()
        self.reasons: Counter[str] = Counter()
        self.sessions_over_policy: Counter[str] = Counter()  # requests that a session placed, by baseline policy
        self.retries = self.resumed = 0
        self.first_token, self.duration, self.held = (Histogram(SECONDS_BUCKETS) for _ in range(3))
        self.output_token = Histogram(OUTPUT_TOKEN_BUCKETS)
        self.output_tokens = 0
        self.first_tokens_s: deque[float] = deque(maxlen=KEPT_FIRST_TOKENS)  # until the history takes them
        self.watchers: list[Callable[[Record], None]] = []  # told of each record once it is booked
        self.forward: Callable[[Record, Usage], None] | None = None  # to the process that keeps the books
        self._placer = placer

    def open(self, record: Record) -> None:
        self.recent.pop(record.id, None)
        self.recent[record.id] = record
        if len(self.recent) > KEPT_REQUESTS:
            self.recent.popitem(last=False)

    def describe(self, decision: Decision, *, remember: bool = False, every_worker: bool = False) -> Placement:
        """With `remember`, later prompts are compared with this one."""
        offers, best = decision.offers, decision.best
        if len(offers) > KEPT_OFFERS and not every_worker:
            shown = [decision.chosen, decision.best, *sorted(offers, key=lambda offer: offer.cost_s)[:KEPT_OFFERS]]
            offers = list({id(offer): offer for offer in shown}.values())[:KEPT_OFFERS]
        compare = self.divergences.record if remember else self.divergences.inspect
        return Placement(
            chosen=decision.chosen.worker.id,
            reason=decision.reason,
            policy=decision.policy,
            rendered=decision.chosen.match.job.rendered,
            block_size=decision.chosen.worker.holdings.block_size,
            outlook=Outlook.of(decision, self._placer.once_cached_tokens(decision)),
            workers=[WorkerOffer.of(offer) for offer in offers],
            divergence=compare(best.match.job, best.worker.holdings.block_size, best.match.tokens),
            skips_cache=decision.chosen.match.job.traits.skips_cache,
        )

    def close(self, record: Record, usage: Usage, now_s: float) -> None:
        record.duration_s = now_s - record.arrival_s
        (self.forward or self.book)(record, usage)

    def book(self, record: Record, usage: Usage) -> None:
        self._count(record, usage)
        for watcher in self.watchers:
            watcher(record)

    def _note_session(self, policy: str) -> None:
        if policy not in self.sessions_over_policy:
            log.warning("requests name sessions, which overrule %s; for a plain baseline, add --no-sessions", policy)
        self.sessions_over_policy[policy] += 1

    def _count(self, record: Record, usage: Usage) -> None:
        assert record.duration_s is not None
        self.outcomes[record.outcome] += 1
        self.retries += len(record.failed_on)
        self.resumed += record.resumed
        placement = record.placement
        if placement is None:
            return
        self.reasons[placement.reason] += 1
        if placement.reason == "session" and placement.policy in BASELINE_POLICIES and record.names_session:
            self._note_session(placement.policy)
        self.held.observe(record.held_s)
        if record.first_byte_s is None or not placement.outlook.prompt_tokens:
            return
        self.duration.observe(record.duration_s)
        output_tokens = record.output_tokens or 0
        self.output_tokens += output_tokens
        if record.streamed:
            self.first_token.observe(record.first_byte_s)
            self.first_tokens_s.append(record.first_byte_s)
            if output_tokens > 1 and record.outcome == "served" and not record.resumed:
                self.output_token.observe((record.duration_s - record.first_byte_s) / (output_tokens - 1))
        record.account = account(placement.outlook, usage.prompt_tokens, usage.cached_tokens)
        self.ledger.book(
            placement.outlook, record.account, self._placer.capacity_tokens, record.arrival_s + record.duration_s
        )
