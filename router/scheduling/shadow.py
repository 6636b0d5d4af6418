"""What `cache_aware` would have hit, while another policy does the routing.

It places every request a second time, on twins of the workers that cache only what it sends them. A twin never sees
generated tokens, and is taken to be as slow as the real worker was, so the estimate errs low.
"""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from msgspec import Struct

from ..config.limits import SessionRules
from ..config.policy_names import DEFAULT_POLICY
from .placer import Placer
from .request import TokenizedRequest
from .worker_view import InFlightRequest, WorkerView


class Observation(Struct):
    prompt_tokens: int = 0
    cached_tokens: int = 0  # as routed: the worker's count, or else the prediction
    cache_aware_tokens: int = 0

    @property
    def added_tokens(self) -> int:
        return self.cache_aware_tokens - self.cached_tokens


class Shadow:
    """A second placer, for --observe."""

    def __init__(self, rules: SessionRules) -> None:
        self.total = Observation()
        self._placer = Placer(DEFAULT_POLICY, rules=rules)
        self._twins: WeakKeyDictionary[WorkerView, WorkerView] = WeakKeyDictionary()

    def begin(self, request: TokenizedRequest, workers: Sequence[WorkerView], now_s: float) -> InFlightRequest:
        decision = self._placer.decide(request, [self._twin(worker) for worker in workers], now_s)
        return self._placer.dispatch(decision, now_s)

    def first_token(self, active: InFlightRequest, now_s: float) -> None:
        active.worker.first_token(active, now_s)

    def finish(self, active: InFlightRequest, prompt_tokens: int | None, cached_tokens: int, now_s: float) -> None:
        active.worker.end(active, now_s)
        if active.first_token_s is not None and active.request.tokens:
            prompt_tokens = prompt_tokens or active.request.tokens
            self.total.prompt_tokens += prompt_tokens
            self.total.cached_tokens += cached_tokens
            self.total.cache_aware_tokens += active.match.tokens * prompt_tokens // active.request.tokens

    def _twin(self, worker: WorkerView) -> WorkerView:
        twin, real = self._twins.get(worker), worker.kv_cache
        if twin is None or twin.kv_cache.block_size != real.block_size:
            twin = self._twins[worker] = WorkerView(worker.id)
        twin.id = worker.id
        twin.token_s = worker.token_s
        twin.tokenization = worker.tokenization
        twin.kv_cache.block_size = real.block_size
        twin.kv_cache.capacity_tokens = real.capacity_tokens
        twin.kv_cache.host_capacity_tokens = real.host_capacity_tokens
        return twin
