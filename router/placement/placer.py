"""Chooses a worker for each job, and follows the job until it ends."""

from collections.abc import Sequence

from msgspec import Struct

from worker.protocol.feed import Change
from worker.protocol.hashing import unpack_hashes

from .cost import Offer, price
from .index import EvictedHashes, leading
from .job import Job
from .openings import Openings
from .policies import MATCHING_POLICIES, POLICIES
from .prefill import PrefillFit, prefill_work
from .view import Flight, WorkerView

MIN_SAMPLE_TOKENS = 32


class Decision(Struct):
    chosen: Offer
    reason: str
    offers: list[Offer]
    best: Offer  # the longest match


class Placer:
    def __init__(self, policy: str, seed: int = 0) -> None:
        self.policy = policy
        self.workers: list[WorkerView] = []
        self._key = POLICIES[policy]
        self._seed = seed
        self._openings = Openings()
        self._evicted = EvictedHashes()
        self._fit = PrefillFit()
        self._turn = 0
        self._fleet_blocks = 0
        self.capacity_tokens = 0

    def set_workers(self, workers: list[WorkerView]) -> None:
        """Called whenever a worker joins, leaves or announces its size."""
        self.workers = workers
        sizes = [(w.holdings.capacity_tokens + w.holdings.host_capacity_tokens, w.holdings.block_size) for w in workers]
        self.capacity_tokens = sum(tokens for tokens, _ in sizes)
        self._fleet_blocks = sum(tokens // block_size for tokens, block_size in sizes)
        self._update_rates()

    def apply(self, worker: WorkerView, change: Change, now_s: float) -> None:
        if worker.holdings.apply(change, now_s) and change.gone and not change.reset:
            self._evicted.add(unpack_hashes(change.gone), self._fleet_blocks)

    def decide(self, job: Job, workers: Sequence[WorkerView], now_s: float) -> Decision:
        """Where the job would go now. Changes nothing that a later decision depends on."""
        for worker in workers:
            worker.holdings.lapse_claims(now_s)
        matches = [worker.holdings.match(job) for worker in workers]
        longest = max(range(len(workers)), key=lambda index: matches[index].tokens)
        share = self._openings.share(job, workers[longest].holdings.block_size, matches[longest].tokens, now_s)
        offers = price(workers, matches, share, now_s)
        key = self._key if job.prompts else POLICIES["least_load"]
        keys = [key(offer, job) for offer in offers]
        lowest = min(keys)
        tied = [offer for offer, each in zip(offers, keys, strict=True) if each == lowest]
        tie_key = (job.key if job.prompts else self._turn) ^ self._seed
        chosen = min(tied, key=lambda offer: offer.worker.rank(tie_key)) if len(tied) > 1 else tied[0]
        return Decision(chosen, self._reason(job, chosen, offers[longest]), offers, offers[longest])

    def dispatch(self, job: Job, decision: Decision, now_s: float) -> Flight:
        best, worker = decision.best, decision.chosen.worker
        self._openings.record(job, best.worker.holdings.block_size, best.match.tokens, now_s)
        self._turn += 1
        worker.last_turn = self._turn
        return worker.begin(job, decision.chosen.match, now_s)

    def once_cached_tokens(self, job: Job, decision: Decision) -> int:
        """The longest match that the fleet would have, had it evicted nothing lately."""
        size = decision.best.worker.holdings.block_size
        total = 0
        for chain in job.chains(size):
            start = decision.best.match.tokens // size if len(job.prompts) == 1 else 0
            total += size * leading(chain.hashes, self._evicted, start, chain.hittable)
        return total

    def finish(self, flight: Flight, cached_tokens: int | None, output_tokens: int | None, now_s: float) -> None:
        """Ends the flight, and learns from its timing if the worker served it."""
        job, worker = flight.job, flight.worker
        worker.end(flight, now_s)
        steps = 1 if job.streamed else output_tokens
        if flight.first_token_s is None or not (flight.alone and steps and job.rendered):
            return
        cached_tokens = flight.match.tokens if cached_tokens is None else cached_tokens
        if job.tokens - cached_tokens >= MIN_SAMPLE_TOKENS:
            for fit in (worker.fit, self._fit):
                fit.observe(prefill_work(cached_tokens, job.tokens), steps, flight.first_token_s - flight.sent_s)
            self._update_rates()

    def _update_rates(self) -> None:
        for worker in self.workers:
            worker.token_s = worker.fit.beside(self._fit)

    def _reason(self, job: Job, chosen: Offer, best: Offer) -> str:
        if not job.prompts:
            return "least_load"
        if self.policy not in MATCHING_POLICIES:
            return self.policy
        if chosen.match.tokens < best.match.tokens:
            return "load"
        if not chosen.match.tokens:
            return "cold"
        if chosen.match.confirmed_tokens == chosen.match.tokens:
            return "cache_match"
        exact = job.rendered and chosen.worker.holdings.quality == "exact"
        return "pending_match" if exact else "approximate_match"
