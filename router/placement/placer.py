"""Chooses a worker for each job, and follows the job until it ends."""

from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from worker.protocol.feed import Change, Load
from worker.protocol.hashing import unpack_hashes

from .breakers import Breakers
from .cost import Offer, Situation, price
from .index import EvictedHashes, leading
from .job import Job
from .openings import Openings, last_matched
from .policies import DEFAULT_POLICY, MATCHING_POLICIES, POLICIES
from .prefill import MIN_SAMPLE_TOKENS, PrefillFit, counted_prefill, prefill_work
from .replicas import Replicas
from .sessions import SessionRules, Sessions
from .shortlist import SMALL_FLEET, shortlist
from .steering import Steering
from .view import Flight, WorkerView

AVERAGED_JOBS = 64
FIRST_TOKENS_PREFERRED_S = 60.0
# A session leaves a worker that costs more than this many times the cheapest, and this much on top.
SESSION_COST_RATIO, SESSION_COST_S = 2.0, 5.0


class Decision(Struct):
    chosen: Offer
    reason: str
    offers: list[Offer]
    allowed: list[Offer]  # those that may take the job, after its session and the pools' shares
    best: Offer  # the longest match
    policy: str
    home: Offer | None  # holds the job's session, or its conversation so far
    opening: int  # the hash at which that match ends, if conversations part there; or else 0


class Counts(Struct):
    """A worker's own, or None where it did not say."""

    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None


class Placer:
    def __init__(self, policy: str, router_id: str = "", rules: SessionRules | None = None, seed: int = 0) -> None:
        self.policy = policy
        self.fixed_policy = False  # whether it overrides a model's own
        self.workers: list[WorkerView] = []
        self.sessions = Sessions(rules or SessionRules())
        self.replicas = Replicas(router_id)
        self.breakers = Breakers()
        self.capacity_tokens = 0
        self._seed = seed
        self._openings = Openings()
        self._evicted = EvictedHashes()
        self._fit = PrefillFit()
        self._mean_output_tokens, self._averaged_jobs = 0.0, 0
        self._turn = 0
        self._stale_rates = 0  # in a large fleet, one sample moves the others' rates too little to visit them all
        self._fleet_blocks = 0

    def set_workers(self, workers: list[WorkerView]) -> None:
        """Called whenever a worker joins, leaves, or announces its name or size."""
        self.workers = workers
        sizes = [(w.holdings.capacity_tokens + w.holdings.host_capacity_tokens, w.holdings.block_size) for w in workers]
        self.capacity_tokens = sum(tokens for tokens, _ in sizes)
        self._fleet_blocks = sum(tokens // block_size for tokens, block_size in sizes)
        self.replicas.set_workers(workers)
        self.breakers.keep(workers)
        self._update_rates()

    def apply(self, worker: WorkerView, change: Change, now_s: float) -> None:
        if worker.holdings.apply(change, now_s) and change.gone and not change.reset:
            self._evicted.add(unpack_hashes(change.gone), self._fleet_blocks)

    def note_report(self, worker: WorkerView, load: Load, now_s: float) -> None:
        """A stream's own first token is the better sample, since it comes with the prompt's position."""
        sample = counted_prefill(worker.reported, load)
        worker.note_report(load, now_s)
        if sample and now_s - worker.sampled_s > FIRST_TOKENS_PREFERRED_S:
            self._learn(worker, *sample)

    def expected_output_tokens(self, job: Job) -> int:
        return round(min(self._mean_output_tokens, job.traits.max_tokens))

    def decide(
        self,
        job: Job,
        workers: Sequence[WorkerView],
        now_s: float,
        held_s: Mapping[WorkerView, float] | None = None,
        steering: Steering | None = None,
        *,
        price_all: bool = False,
    ) -> Decision:
        """Where the job would go now. Changes nothing that a later decision depends on."""
        policy = steering.policy if steering and steering.policy and not self.fixed_policy else self.policy
        pools, home_id = (
            steering.by_pool(workers) if steering else (workers,),
            self.sessions.home(job.traits.session, now_s),
        )
        if len(workers) > SMALL_FLEET and policy == DEFAULT_POLICY and job.prompts and not price_all:
            workers = [worker for pool in pools for worker in shortlist(job, pool, home_id, held_s or {}, now_s)]
        matches = [worker.match(job, now_s) for worker in workers]
        matched_tokens = [match.tokens for match in matches]
        longest = matched_tokens.index(max(matched_tokens))
        size = workers[longest].holdings.block_size
        share = self._openings.share(matches[longest].job, size, matches[longest].tokens, now_s)
        offers = price(workers, matches, Situation(now_s, share, self.expected_output_tokens(job), held_s or {}))
        best, session = offers[longest], self._session_home(job, offers, home_id) if home_id else None
        home = session or (steering.history(offers, best) if steering and share == 1 else None)
        allowed = offers
        if steering and not (session and (self.sessions.rules.strict or job.traits.strict)):
            allowed = steering.narrow(job, offers, home, now_s)
        if session and any(offer is session for offer in allowed):
            chosen, reason, allowed = session, "session", [session]
        else:
            chosen = self._lowest(job, allowed, policy)
            steered = max(offer.match.tokens for offer in allowed) < best.match.tokens
            reason = "pool_share" if steered and policy in MATCHING_POLICIES else _reason(chosen, best, policy)
        opening = last_matched(best.match.job, size, best.match.tokens) if share < 1 else 0
        return Decision(chosen, reason, offers, allowed, best, policy, home, opening)

    def dispatch(self, decision: Decision, now_s: float) -> Flight:
        best, worker, job = decision.best, decision.chosen.worker, decision.chosen.match.job
        self._openings.record(best.match.job, best.worker.holdings.block_size, best.match.tokens, now_s)
        if job.traits.session is not None:
            self.sessions.bind(job.traits.session, worker.id, now_s)
        self._turn += 1
        worker.last_turn = self._turn
        self.replicas.note_change(worker)
        flight = worker.begin(decision.chosen.match, self.expected_output_tokens(job), now_s)
        self.breakers.begin(flight)
        return flight

    def first_token(self, flight: Flight, now_s: float) -> None:
        flight.worker.first_token(flight, now_s)
        self.replicas.note_change(flight.worker)

    def finish(self, flight: Flight, counts: Counts, now_s: float) -> None:
        """Ends the flight, and learns from its timing if the worker served it."""
        job, worker = flight.job, flight.worker
        cached_tokens, output_tokens = counts.cached_tokens, counts.output_tokens
        worker.end(flight, now_s)
        if flight.promise:
            worker.holdings.check(job, flight.promise, counts.prompt_tokens, cached_tokens, now_s)
        self.replicas.note_change(worker)
        if output_tokens and job.prompts:
            self._averaged_jobs = min(self._averaged_jobs + 1, AVERAGED_JOBS)
            self._mean_output_tokens += (
                output_tokens / len(job.prompts) - self._mean_output_tokens
            ) / self._averaged_jobs
        if flight.first_token_s is None or not (flight.alone and job.traits.streamed and job.exact):
            return
        cached_tokens = flight.match.tokens if cached_tokens is None else cached_tokens
        if job.tokens - cached_tokens >= MIN_SAMPLE_TOKENS:
            worker.sampled_s = now_s
            self._learn(worker, prefill_work(cached_tokens, job.tokens), flight.first_token_s - flight.sent_s)

    def once_cached_tokens(self, decision: Decision) -> int:
        """The longest match that the fleet would have, had it evicted nothing lately."""
        job, size = decision.best.match.job, decision.best.worker.holdings.block_size
        total = 0
        for chain in job.chains(size):
            held_tokens = decision.best.match.tokens + decision.best.match.unusable_tokens
            start = held_tokens // size if len(job.prompts) == 1 else 0
            total += size * leading(chain.hashes, self._evicted, start, chain.hittable)
        return total

    def _lowest(self, job: Job, offers: list[Offer], policy: str) -> Offer:
        key = POLICIES[policy if job.prompts else "least_load"]
        keys = [key(offer, job) for offer in offers]
        lowest = min(keys)
        tied = [offer for offer, each in zip(offers, keys, strict=True) if each == lowest]
        # Matching policies break ties alike on every router. The others must not gain an affinity by it.
        tie_key = (job.key if job.prompts and policy in MATCHING_POLICIES else self._turn) ^ self._seed
        return min(tied, key=lambda offer: offer.worker.rank(tie_key)) if len(tied) > 1 else tied[0]

    def _session_home(self, job: Job, offers: list[Offer], home_id: str) -> Offer | None:
        home = next((offer for offer in offers if offer.worker.id == home_id), None)
        if home is None or self.sessions.rules.strict or job.traits.strict:
            return home
        bearable_s = SESSION_COST_RATIO * min(offer.cost_s for offer in offers) + SESSION_COST_S
        return home if home.cost_s <= bearable_s else None

    def _learn(self, worker: WorkerView, work: float, seconds: float) -> None:
        for fit in (worker.fit, self._fit):
            fit.observe(work, seconds)
        worker.token_s, worker.rate_at_bound = worker.fit.beside(self._fit.line())
        self._stale_rates += SMALL_FLEET
        if self._stale_rates >= len(self.workers):
            self._update_rates()

    def _update_rates(self) -> None:
        self._stale_rates, line = 0, self._fit.line()
        for worker in self.workers:
            worker.token_s, worker.rate_at_bound = worker.fit.beside(line)


def redirected(decision: Decision, offer: Offer) -> Decision:
    """The same decision, for another of its allowed workers."""
    return replace(decision, chosen=offer, reason=_reason(offer, decision.best, decision.policy))


def _reason(chosen: Offer, best: Offer, policy: str) -> str:
    if not chosen.match.job.prompts:
        return "least_load"
    if policy not in MATCHING_POLICIES:
        return policy
    if chosen.match.tokens < best.match.tokens:
        return "load"
    if not chosen.match.tokens:
        return "cold"
    if chosen.match.confirmed_tokens == chosen.match.tokens:
        return "cache_match"
    exact = chosen.match.job.exact and chosen.worker.holdings.quality == "exact"
    return "pending_match" if exact else "approximate_match"
