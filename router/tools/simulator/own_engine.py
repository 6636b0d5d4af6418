"""Our worker's own scheduler and cache, with the timing model in place of the forward pass."""

from itertools import repeat

from worker.cache.blocks import TokenChain
from worker.cache.pool import BlockPool
from worker.engine.plan import Sampling
from worker.engine.request import Request
from worker.engine.scheduler import Limits, Scheduler, Step
from worker.protocol.errors import RequestError
from worker.protocol.feed import Announcement, Load
from worker.protocol.hashing import unpack_tokens

from ...scheduling.request import TokenizedRequest
from .clock import Clock
from .engine import STEP_TOKENS, Call, Publisher, SimulatedEngine, Timing

_GREEDY = Sampling(temperature=0)
_OUTPUT_TOKEN = 0xFFFF_FFFF  # no prompt has it: a trace gives a reply's blocks new ids when they return


class OwnEngine(SimulatedEngine):
    """The engine of `--engine warmroute`."""

    def __init__(self, clock: Clock, timing: Timing, publish: Publisher, worker: Announcement, eviction: str) -> None:
        super().__init__(clock, timing, publish)
        size = worker.block_size
        self._pool = BlockPool(size, worker.capacity_tokens // size, worker.host_capacity_tokens // size, eviction)
        self._scheduler = Scheduler(self._pool, Limits(1 << 30, STEP_TOKENS, waiting_requests=1 << 30))
        self._calls: dict[Request, Call] = {}
        self._step: Step | None = None

    def load(self) -> Load:
        return self._scheduler.load()

    def held_tokens(self, request: TokenizedRequest) -> int:
        return self._pool.estimate_match(self._chain(request)) * self._pool.block_size

    def take_copy(self, request: TokenizedRequest, start: int, end: int) -> None:
        pool, chain = self._pool, self._chain(request)
        slots = pool.reserve_host_slots(chain, (end - start) // pool.block_size)
        pool.enter(chain, start // pool.block_size, slots, len(slots), self._clock.now_s)
        self._publish(pool.take_moves())

    def _chain(self, request: TokenizedRequest) -> TokenChain:
        return TokenChain(unpack_tokens(request.prompts[0]), self._pool.block_size)

    def _enqueue(self, call: Call) -> None:
        request = Request(self._chain(call.request), sampling=_GREEDY, max_tokens=call.output_tokens)
        try:
            self._scheduler.add(request, self._clock.now_s)
            self._calls[request] = call
        except RequestError:
            self._clock.after(0, call.refuse)

    def _plan(self) -> tuple[float, int] | None:
        if not self._scheduler.busy:
            return None
        step = self._step = self._scheduler.schedule(self._clock.now_s)
        if moves := self._pool.take_moves():
            self._publish(moves)
        timing = self._timing
        size = self._pool.block_size
        decoding = [request for request in step.sampled if len(request.chain.tokens) > request.prompt_tokens]
        seconds = timing.step_s + timing.restore_s * size * len(step.plan.restores)
        seconds += timing.context_s * sum(request.prompt_tokens for request in decoding)
        for chunk in step.plan.chunks:
            count = len(chunk.tokens)
            seconds += timing.token_s if count == 1 else timing.prefill_s(chunk.start, chunk.start + count)
        step_tokens = sum(len(chunk.tokens) for chunk in step.plan.chunks)
        if step.plan.restores or not decoding or step_tokens > len(decoding):
            return seconds, 1
        # The scheduler would plan the same step until a request ends or fills a block.
        repeats = []
        for request in decoding:
            length = len(request.chain.tokens)
            room_in_block = -length % size
            repeats.append(min(request.end_tokens - length, room_in_block or 1))
        return seconds, min(repeats)

    def _commit(self, repeats: int) -> None:
        step = self._step
        assert step is not None
        if repeats > 1:  # the scheduler commits only the last of the steps
            for request in step.sampled:
                request.chain.tokens.extend(repeat(_OUTPUT_TOKEN, repeats - 1))
                request.computed_tokens += repeats - 1
        for output in self._scheduler.commit(step, [_OUTPUT_TOKEN] * len(step.sampled), self._clock.now_s):
            request = output.request
            assert request.hit is not None
            if len(request.chain.tokens) == request.prompt_tokens + 1:
                self._calls[request].first_token(request.hit.tokens)
            if request.finished:
                self._calls.pop(request).end()
