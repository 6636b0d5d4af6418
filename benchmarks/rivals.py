"""Other routers' default rules as policies, so that one simulator runs both sides.

    warmroute simulate TRACE --policy cache_aware --policy benchmarks.rivals:LMetric

None of these routers holds a request, so each is sent at once. All but SMG get this router's prefix index, which knows
of evictions and of requests in flight, and all see the load of every replica. That is their best case.
"""

import random
from abc import abstractmethod
from collections import defaultdict

import warmroute

TIES = random.Random(0)


class Rival(warmroute.Policy):
    """Takes the candidate with the lowest score, and a random one among equals."""

    holds = False
    report_interval_s = 1.0  # how often it must hear the engines' load, in a fair simulation

    def choose(self, request, candidates):
        scores = self.scores(request, candidates)
        lowest = min(scores)
        return TIES.choice([each for each, score in zip(candidates, scores, strict=True) if score == lowest])

    @abstractmethod
    def scores(self, request, candidates): ...


def prefill_tokens(request, candidate):
    """What the worker would have to compute before this request's first token."""
    return candidate.pending_tokens + request.prompt_tokens - candidate.cached_tokens


class Smg(Rival):
    """SMG's `cache_aware` for HTTP workers. It remembers what it sent to each worker, and hears of no eviction.

    It follows the longest match if that covers enough of the prompt and the load is even. Otherwise it goes by load.
    """

    CACHE_THRESHOLD = 0.3
    BALANCE_REQUESTS = 64
    BALANCE_RATIO = 1.5
    BLOCK_SIZE = 512

    def __init__(self):
        self._history = defaultdict(set)

    def choose(self, request, candidates):
        chosen = super().choose(request, candidates)
        self._history[chosen.id].update(request.block_hashes(self.BLOCK_SIZE))
        return chosen

    def scores(self, request, candidates):
        in_flight = [each.in_flight for each in candidates]
        if max(in_flight) > max(min(in_flight) + self.BALANCE_REQUESTS, min(in_flight) * self.BALANCE_RATIO):
            return in_flight
        hashes = request.block_hashes(self.BLOCK_SIZE)
        matched = [self.BLOCK_SIZE * len(self._history[each.id].intersection(hashes)) for each in candidates]
        if max(matched) / max(1, request.prompt_tokens) > self.CACHE_THRESHOLD:
            return [request.prompt_tokens - tokens for tokens in matched]
        return in_flight


class Dynamo(Rival):
    """Dynamo's KV router: the prefill that a worker would have, plus the KV that it would hold, weighted alike."""

    def scores(self, request, candidates):
        return [prefill_tokens(request, each) + each.active_tokens for each in candidates]


class LMetric(Rival):
    """LMetric: the prefill that a worker would have, times the batch that it would run."""

    def scores(self, request, candidates):
        return [prefill_tokens(request, each) * (each.in_flight + 1) for each in candidates]


class LlmdSticky(Rival):
    """llm-d's affinity filter, and then the least prefill.

    Workers that hold most of the prompt are the only choices, until their backlog is too far above the others'.
    """

    AFFINITY_THRESHOLD = 0.8
    MAX_PENALTY_S = 18
    PREFILL_TOKENS_PER_S = 15_928

    def scores(self, request, candidates):
        warm = {each.id for each in candidates if each.cached_tokens >= self.AFFINITY_THRESHOLD * request.prompt_tokens}
        if 0 < len(warm) < len(candidates):
            warm_backlog = min(each.pending_tokens for each in candidates if each.id in warm)
            cold_backlog = min(each.pending_tokens for each in candidates if each.id not in warm)
            if warm_backlog - cold_backlog > self.MAX_PENALTY_S * self.PREFILL_TOKENS_PER_S:
                warm = set()
        return [(each.id not in warm, prefill_tokens(request, each)) for each in candidates]


class LlmdBlend(Rival):
    """llm-d's weighted scorers, each from 0 to 1: the prefix match, the shortness of the queue, and free KV."""

    PREFIX_WEIGHT = 3
    QUEUE_WEIGHT = 2
    KV_WEIGHT = 2
    report_interval_s = 0.05  # it scrapes the engines' metrics this often

    def scores(self, request, candidates):
        longest = max(each.waiting for each in candidates)
        spread = longest - min(each.waiting for each in candidates)

        def merit(candidate):
            prefix = candidate.cached_tokens / max(1, request.prompt_tokens)
            queue = (longest - candidate.waiting) / spread if spread else 1.0
            return self.PREFIX_WEIGHT * prefix + self.QUEUE_WEIGHT * queue + self.KV_WEIGHT * (1 - candidate.kv_usage)

        return [-merit(each) for each in candidates]


RIVALS = {"smg": Smg, "dynamo": Dynamo, "lmetric": LMetric, "llmd_sticky": LlmdSticky, "llmd_blend": LlmdBlend}
