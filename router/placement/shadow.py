"""What `cache_aware` would have hit, while another policy does the routing.

It places every job a second time, on twins of the workers that cache only what it sends them. A twin never sees
generated tokens, and is taken to be as slow as the real worker was, so the estimate errs low.
"""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from msgspec import Struct

from .job import Job
from .placer import Placer
from .policies import DEFAULT_POLICY
from .sessions import SessionRules
from .view import Flight, WorkerView


class Observation(Struct):
    prompt_tokens: int = 0
    cached_tokens: int = 0  # as routed: the worker's count, or else the prediction
    cache_aware_tokens: int = 0

    @property
    def added_tokens(self) -> int:
        return self.cache_aware_tokens - self.cached_tokens


class Shadow:
    def __init__(self, rules: SessionRules) -> None:
        self.total = Observation()
        self._placer = Placer(DEFAULT_POLICY, rules=rules)
        self._twins: WeakKeyDictionary[WorkerView, WorkerView] = WeakKeyDictionary()

    def begin(self, job: Job, workers: Sequence[WorkerView], now_s: float) -> Flight:
        decision = self._placer.decide(job, [self._twin(worker) for worker in workers], now_s)
        return self._placer.dispatch(decision, now_s)

    def first_token(self, flight: Flight, now_s: float) -> None:
        flight.worker.first_token(flight, now_s)

    def finish(self, flight: Flight, prompt_tokens: int | None, cached_tokens: int, now_s: float) -> None:
        flight.worker.end(flight, now_s)
        if flight.first_token_s is not None and flight.job.tokens:
            prompt_tokens = prompt_tokens or flight.job.tokens
            self.total.prompt_tokens += prompt_tokens
            self.total.cached_tokens += cached_tokens
            self.total.cache_aware_tokens += flight.match.tokens * prompt_tokens // flight.job.tokens

    def _twin(self, worker: WorkerView) -> WorkerView:
        twin, real = self._twins.get(worker), worker.holdings
        if twin is None or twin.holdings.block_size != real.block_size:
            twin = self._twins[worker] = WorkerView(worker.id)
        twin.id, twin.token_s, twin.dialect = worker.id, worker.token_s, worker.dialect
        twin.holdings.block_size = real.block_size
        twin.holdings.capacity_tokens = real.capacity_tokens
        twin.holdings.host_capacity_tokens = real.host_capacity_tokens
        return twin
