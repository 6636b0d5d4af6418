"""A policy of your own. Try it with: warmroute simulate trace.jsonl --policy fewest_missed:FewestMissed"""

from collections.abc import Sequence

import warmroute

TOKENS_PER_REQUEST = 500  # a request that is running counts as this many tokens to compute


class FewestMissed(warmroute.Policy):
    def choose(
        self, request: warmroute.PolicyRequest, candidates: Sequence[warmroute.Candidate]
    ) -> warmroute.Candidate:
        def work(worker: warmroute.Candidate) -> int:
            return request.prompt_tokens - worker.cached_tokens + TOKENS_PER_REQUEST * worker.in_flight

        return min(candidates, key=work)
