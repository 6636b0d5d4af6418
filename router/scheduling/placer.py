"""Chooses a worker for each request, and follows the request until it ends."""

from collections.abc import Hashable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from worker.protocol.feed import Change, Load
from worker.protocol.hashing import unpack_hashes
from worker.protocol.stream_events import Usage

from ..config.limits import SessionRules
from ..config.policy_names import DEFAULT_POLICY, OUR_POLICIES
from .breakers import Breakers
from .copies import Copies
from .cost import Candidate, ScoringContext, score
from .disaggregation import Prefillers, with_splits
from .index import EvictedHashes, leading
from .policies import MATCHING_POLICIES, Policies
from .prefill import MIN_SAMPLE_TOKENS, PrefillFit, counted_prefill, prefill_work
from .prefill_weight import PrefillWeight
from .replicas import Replicas
from .request import TokenizedRequest
from .sessions import Sessions
from .shared_prefixes import SharedPrefixes, last_matched
from .shortlist import SMALL_FLEET, Shortlister
from .traffic_split import TrafficSplit
from .worker_view import InFlightRequest, WorkerView

AVERAGED_REQUESTS = 64
FIRST_TOKENS_PREFERRED_S = 60.0
# A session leaves a worker that costs more than this many times the cheapest, and this much on top.
SESSION_COST_RATIO, SESSION_COST_S = 2.0, 5.0


class Decision(Struct):
    """Where a request would go, and all that was weighed."""

    chosen: Candidate
    reason: str
    candidates: list[Candidate]
    allowed: list[Candidate]  # those that may take the request, after its session and the pools' shares
    permitted: list[Candidate]  # those, and the others to which its session may move
    best: Candidate  # the longest match
    policy: str
    home: Candidate | None  # holds the request's session, or its conversation so far
    branch_point: int  # the hash at which that match ends, if conversations part there; or else 0
    once_cached_tokens: int | None = None  # worked out when it is first asked for
    prefills: Mapping[Hashable, "Decision"] | None = None  # the choice of a prefill worker, for each pairing

    @property
    def prefill(self) -> "Decision | None":
        """Of the worker that computes the prompt, if the chosen one only decodes."""
        return self.prefills[self.chosen.worker.peering.pairing] if self.prefills and self.chosen.prefill_leg else None


class Placer:
    """Scores the workers for a request and asks a policy to choose. It reserves the load, and learns from the end.

    With `fixed`, `policy` overrides each model's own.
    """

    def __init__(
        self,
        policy: str,
        replicas: Replicas | None = None,
        rules: SessionRules | None = None,
        policies: Policies | None = None,
        *,
        fixed: bool = False,
    ) -> None:
        self.policy = policy
        self.policies = policies or Policies()
        self._fixed = fixed
        self.workers: list[WorkerView] = []
        self.sessions = Sessions(rules or SessionRules())
        self.replicas = Replicas("") if replicas is None else replicas
        self.breakers = Breakers()
        self.copies = Copies()
        self.prefill_weight = PrefillWeight()
        self.capacity_tokens = 0
        self._shared_prefixes = SharedPrefixes()
        self._shortlister = Shortlister()
        self._evicted = EvictedHashes()
        self._fit = PrefillFit()
        self._mean_output_tokens = 0.0
        self._averaged_requests = 0
        self._stale_rates = 0  # in a large fleet, one sample moves the others' rates too little to visit them all
        self._fleet_blocks = 0

    def set_workers(self, workers: list[WorkerView], leaving: Sequence[WorkerView] = ()) -> None:
        """Called whenever a worker joins, leaves, or announces its name or size. Those `leaving` are still read."""
        self.workers = workers
        self.copies.set_workers(workers, leaving)
        sizes = [(w.kv_cache.capacity_tokens + w.kv_cache.host_capacity_tokens, w.kv_cache.block_size) for w in workers]
        self.capacity_tokens = sum(tokens for tokens, _ in sizes)
        self._fleet_blocks = sum(tokens // block_size for tokens, block_size in sizes)
        self.replicas.set_workers(workers)
        self._shortlister.set_workers(workers)
        self.breakers.keep(workers)
        self._update_rates()

    def apply(self, worker: WorkerView, change: Change, now_s: float) -> None:
        if worker.kv_cache.apply(change, now_s) and change.gone and not change.reset:
            self._evicted.add(unpack_hashes(change.gone), self._fleet_blocks)

    def note_report(self, worker: WorkerView, load: Load, now_s: float) -> None:
        """A stream's own first token is the better sample, since it comes with the prompt's position."""
        sample = counted_prefill(worker.reported, load)
        self.copies.note_report(worker, load, now_s)
        worker.note_report(load, now_s)
        if sample and now_s - worker.sampled_s > FIRST_TOKENS_PREFERRED_S:
            self._learn(worker, *sample)

    def expected_output_tokens(self, request: TokenizedRequest) -> int:
        return round(min(self._mean_output_tokens, request.traits.max_tokens))

    def decide(
        self,
        request: TokenizedRequest,
        workers: Sequence[WorkerView],
        now_s: float,
        held_s: Mapping[WorkerView, float] | None = None,
        split: TrafficSplit | None = None,
        *,
        prefillers: Prefillers | None = None,
        score_all: bool = False,
    ) -> Decision:
        """Where the request would go now. Changes nothing that a later decision depends on."""
        policy = split.policy if split and split.policy and not self._fixed else self.policy
        pools = split.by_pool(workers) if split else (workers,)
        home_id = self.sessions.home(request.traits.session, now_s)
        held_s = held_s or {}
        weight = self.prefill_weight.value
        if len(workers) > SMALL_FLEET and policy == DEFAULT_POLICY and request.prompts and not score_all:
            shortlist = self._shortlister.shortlist
            workers = [worker for pool in pools for worker in shortlist(request, pool, home_id, held_s, weight, now_s)]
        matches = [worker.match(request, now_s) for worker in workers]
        matched_tokens = [match.tokens for match in matches]
        longest = matched_tokens.index(max(matched_tokens))
        size = workers[longest].kv_cache.block_size
        share = self._shared_prefixes.share(matches[longest].request, size, matches[longest].tokens, now_s)
        context = ScoringContext(now_s, share, weight, self.expected_output_tokens(request), held_s)
        may_copy = self.copies.are_possible and policy == DEFAULT_POLICY
        sources = self.copies.sources(request, workers, matches, now_s) if may_copy else None
        priced = (
            [self.copies.priced(*pair, sources) for pair in zip(workers, matches, strict=True)] if sources else None
        )
        candidates = score(workers, priced or matches, context)
        prefills = self._choose_prefills(request, prefillers, context) if prefillers else None
        if prefillers and prefills:
            legs = {pairing: decision.chosen for pairing, decision in prefills.items()}
            always = prefillers.mode == "always"
            candidates = with_splits(candidates, matches, legs, always, self.copies.link_of, context)
        best = candidates[longest]
        session = self._session_home(request, candidates, home_id) if home_id else None
        home = session or (split.history(candidates, best) if split and share == 1 else None)
        allowed = candidates
        if session and (self.sessions.rules.strict or request.traits.strict):
            allowed = [session]
        elif split:
            allowed = split.narrow(request, candidates, home, now_s)
        permitted = allowed
        if session and any(candidate is session for candidate in allowed):
            chosen, reason, allowed = session, "session", [session]
        else:
            chosen, policy = self.policies.choose(policy, request, allowed)
            steered = max(candidate.match.tokens for candidate in allowed) < best.match.tokens
            reason = "pool_share" if steered and policy in MATCHING_POLICIES else _reason(chosen, best, policy)
        if sources:
            self.copies.add_trial(chosen, sources, now_s)
            reason = "copy" if chosen.match.source else reason
        branch_point = last_matched(matches[longest].request, size, matched_tokens[longest]) if share < 1 else 0
        return Decision(
            chosen, reason, candidates, allowed, permitted, best, policy, home, branch_point, None, prefills
        )

    def dispatch(self, decision: Decision, now_s: float, *, is_prefill_leg: bool = False) -> InFlightRequest:
        """Reserves the request's load on the chosen worker."""
        best = decision.best
        worker, match = decision.chosen.worker, decision.chosen.match
        request = match.request
        if not match.is_received:  # then its prefill leg does this
            self._shared_prefixes.record(best.match.request, best.worker.kv_cache.block_size, best.match.tokens, now_s)
            self.prefill_weight.observe(best.match.request.tokens, self.once_cached_tokens(decision))
        if request.traits.session is not None and not is_prefill_leg:
            self.sessions.bind(request.traits.session, worker.id, now_s)
        if match.source and not match.transfer_s:
            self.copies.link_of(worker).note_trial(now_s)
        self.policies.turn += 1
        worker.last_turn = self.policies.turn
        self.replicas.note_change(worker)
        active = worker.begin(match, 1 if is_prefill_leg else self.expected_output_tokens(request), now_s)
        self.breakers.begin(active)
        return active

    def first_token(self, active: InFlightRequest, now_s: float) -> None:
        active.worker.first_token(active, now_s)
        self.replicas.note_change(active.worker)

    def finish(self, active: InFlightRequest, usage: Usage, now_s: float) -> None:
        """Frees the request's load, and learns from its timing if the worker served it."""
        request, worker = active.request, active.worker
        cached_tokens, output_tokens = usage.cached_tokens, usage.output_tokens
        worker.end(active, now_s)
        if active.first_token_s is not None:
            self.replicas.residents.note_turn_end(active, now_s)
        if active.predicted_hit:
            worker.kv_cache.check(request, active.predicted_hit, usage.prompt_tokens, cached_tokens, now_s)
        self.replicas.note_change(worker)
        if output_tokens and request.prompts:
            self._averaged_requests = min(self._averaged_requests + 1, AVERAGED_REQUESTS)
            of_one_choice = output_tokens / max(len(request.prompts), request.traits.choices)
            self._mean_output_tokens += (of_one_choice - self._mean_output_tokens) / self._averaged_requests
        if active.first_token_s is None or not (active.shows_speed and request.traits.streamed and request.exact):
            return
        if active.match.source or active.match.is_received:
            self._time_transfer(active, active.first_token_s - active.sent_s, now_s)
            return
        cached_tokens = active.match.tokens if cached_tokens is None else cached_tokens
        if request.tokens - cached_tokens >= MIN_SAMPLE_TOKENS:
            worker.sampled_s = now_s
            self._learn(worker, prefill_work(cached_tokens, request.tokens), active.first_token_s - active.sent_s)

    def once_cached_tokens(self, decision: Decision) -> int:
        """The longest match that the fleet would have, had it evicted nothing lately."""
        if decision.once_cached_tokens is not None:
            return decision.once_cached_tokens
        request, size = decision.best.match.request, decision.best.worker.kv_cache.block_size
        total = 0
        for chain in request.chains(size):
            held_tokens = decision.best.match.tokens + decision.best.match.unusable_tokens
            start = held_tokens // size if len(request.prompts) == 1 else 0
            total += size * leading(chain.hashes, self._evicted, start, chain.hittable)
        decision.once_cached_tokens = total
        return total

    def _choose_prefills(
        self, request: TokenizedRequest, prefillers: Prefillers, context: ScoringContext
    ) -> dict[Hashable, Decision]:
        return {
            pairing: self.decide(request, workers, context.now_s, context.held_s, prefillers.split)
            for pairing, workers in prefillers.by_pairing().items()
        }

    def _time_transfer(self, active: InFlightRequest, first_token_s: float, now_s: float) -> None:
        """For a stock engine, which does not report it: the time to the first token, less any prefill."""
        worker, match = active.worker, active.match
        if worker.peering.peer_port or not worker.peering.copies:
            tokens = match.copied_tokens or match.request.tokens - match.tokens
            self.copies.link_of(worker).observe(tokens, first_token_s - match.work * worker.token_s, now_s)

    def _session_home(self, request: TokenizedRequest, candidates: list[Candidate], home_id: str) -> Candidate | None:
        home = next((candidate for candidate in candidates if candidate.worker.id == home_id), None)
        if home is None or self.sessions.rules.strict or request.traits.strict:
            return home
        bearable_s = SESSION_COST_RATIO * min(candidate.cost_s for candidate in candidates) + SESSION_COST_S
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


def redirected(decision: Decision, candidate: Candidate) -> Decision:
    """The same decision, for another of its allowed workers."""
    return replace(decision, chosen=candidate, reason=_reason(candidate, decision.best, decision.policy))


def _reason(chosen: Candidate, best: Candidate, policy: str) -> str:
    if not chosen.match.request.prompts and policy in OUR_POLICIES:
        return "least_load"
    if policy not in MATCHING_POLICIES:
        return policy
    if chosen.match.source:
        return "copy"
    if chosen.match.tokens < best.match.tokens:
        return "load"
    if not chosen.match.tokens:
        return "cold"
    if chosen.match.confirmed_tokens == chosen.match.tokens:
        return "cache_match"
    exact = chosen.match.request.exact and chosen.worker.kv_cache.quality == "exact"
    return "pending_match" if exact else "approximate_match"
