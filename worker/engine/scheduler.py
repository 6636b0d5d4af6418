"""Decides what each step computes. Pure: time is passed in, and the model is someone else's to run.

A step has one token budget, shared by decode and chunked prefill. Blocks enter the cache when they are planned, and
a request is admitted only once every prompt admitted before it is planned to its end, so requests that arrive
together compute a shared prefix once.
"""

from msgspec import Struct

from ..cache.blocks import Block, TokenChain
from ..cache.pins import Pins
from ..cache.pool import BlockPool
from ..cache.statistics import Hit, HitCounter
from ..protocol.errors import RequestError
from ..protocol.feed import Load, Tier
from ..protocol.hashing import hittable_blocks
from .plan import Chunk, Plan
from .request import Output, Request
from .waiting import WaitingQueue


class Limits(Struct, frozen=True):
    context_tokens: int
    step_tokens: int = 2048
    running_requests: int = 256
    waiting_requests: int = 4096
    pin_budget: float = 0.5


class Step(Struct):
    plan: Plan
    sampled: list[Request]  # the request behind each token that the plan yields
    ended: list[Output]  # requests that ended without running


class Scheduler:
    def __init__(self, pool: BlockPool, limits: Limits) -> None:
        self.pool = pool
        self.limits = limits
        self.pins = Pins(pool, limits.pin_budget)
        self.hits = HitCounter(pool)
        self.preemptions = 0
        self._waiting = WaitingQueue(limits.step_tokens)
        self._running: list[Request] = []

    @property
    def busy(self) -> bool:
        return bool(self._running or self._waiting)

    def load(self) -> Load:
        return Load(
            waiting=len(self._waiting),
            running=len(self._running),
            free_tokens=self.pool.free_blocks * self.pool.block_size,
            waiting_tokens=sum(request.prompt_tokens for request in self._waiting),
            pinned_tokens=self.pins.pinned_blocks * self.pool.block_size,
        )

    def lookup(self, chain: TokenChain) -> list[Block]:
        """The blocks that the chain would hit now."""
        return self.pool.match(chain, hittable_blocks(len(chain.tokens), self.pool.block_size))

    def add(self, request: Request, now_s: float) -> None:
        """Queues the request, or raises if it can never run."""
        if len(self._waiting) >= self.limits.waiting_requests:
            raise RequestError(f"{len(self._waiting)} requests are already waiting", status=503, code="queue_full")
        request.arrival_s = now_s
        request.end_tokens = self._end_tokens(request)
        spec = request.pin_spec
        if spec and (hashes := request.chain.hashes[: spec.tokens // self.pool.block_size]):
            request.pin = self.pins.reserve(spec, hashes, now_s)
        self._waiting.add(
            request, request.prompt_tokens - self.pool.estimate_match(request.chain) * self.pool.block_size
        )

    def abort(self, request: Request, now_s: float) -> None:
        """Safe while a step runs: the freed slots are given out by the next `schedule` at the earliest."""
        if not request.finished:
            (self._running if request.table else self._waiting).remove(request)
            self._finish(request, now_s)

    def schedule(self, now_s: float) -> Step:
        step = Step(Plan(), [], [])
        budget = self.limits.step_tokens
        preemptions = self.preemptions
        index = 0
        while index < len(self._running) and budget:
            if self._make_room(self._running[index], now_s):
                budget -= self._plan_chunk(step, self._running[index], budget, now_s)
            index += 1
        may_admit = preemptions == self.preemptions or not self._running
        while may_admit and self._waiting and budget and len(self._running) < self.limits.running_requests:
            request = self._waiting.first
            if self._admit(request, now_s):
                self._waiting.remove(request)
                self._running.append(request)
                budget -= self._plan_chunk(step, request, budget, now_s)
            elif self._running:
                break
            else:
                self._waiting.remove(request)
                step.ended.append(self._crowded_out(request, now_s))
        step.plan.offloads, step.plan.restores = self.pool.take_copies()
        return step

    def commit(self, step: Step, tokens: list[int], now_s: float) -> list[Output]:
        outputs = step.ended
        for request, token in zip(step.sampled, tokens, strict=True):
            if request.table is None:  # aborted meanwhile
                continue
            if request.pin and not request.pin.blocks:
                self.pins.take_hold(request.pin, request.table.blocks, now_s)
            request.chain.append(token)
            output = Output(request, token)
            if token in request.stop_token_ids:
                output.finish_reason = "stop"
            elif len(request.chain.tokens) >= request.end_tokens:
                output.finish_reason = "length"
            if output.finish_reason:
                self._running.remove(request)
                self._finish(request, now_s)
            outputs.append(output)
        return outputs

    def _end_tokens(self, request: Request) -> int:
        wanted = request.prompt_tokens + (request.max_tokens or 1)
        asked = f"the prompt has {request.prompt_tokens} tokens and asks for {request.max_tokens or 1} more"
        if wanted > self.limits.context_tokens:
            raise RequestError(
                f"{asked}, but the model's context holds {self.limits.context_tokens}", code="context_length_exceeded"
            )
        if request.warming and request.pin_spec:  # the pin budget is its limit
            return wanted
        others_pinned = self.pins.pinned_blocks - sum(block_hash in self.pins for block_hash in request.chain.hashes)
        room_tokens = (self.pool.device_blocks - others_pinned) * self.pool.block_size
        if wanted - 1 > room_tokens:  # the last token needs no KV
            pinned = f" beside {others_pinned * self.pool.block_size} pinned ones" if others_pinned else ""
            raise RequestError(
                f"{asked}, but the cache has room for {room_tokens} tokens{pinned}", code="context_length_exceeded"
            )
        return wanted if request.max_tokens else min(self.limits.context_tokens, room_tokens + 1)

    def _admit(self, request: Request, now_s: float) -> bool:
        size = self.pool.block_size
        matched = self.lookup(request.chain)
        host_tokens = size * sum(block.tier is Tier.HOST for block in matched)
        recoverable = self.hits.recoverable_blocks(request.chain, len(matched))
        request.table = self.pool.acquire(matched, -(-len(request.chain.tokens) // size), now_s)
        if request.table is None:
            return False
        request.computed_tokens = len(matched) * size
        if request.hit is None:
            request.hit = Hit(request.computed_tokens - host_tokens, host_tokens)
            if not request.warming:
                self.hits.record(request.prompt_tokens, request.hit, recoverable, now_s)
        return True

    def _make_room(self, request: Request, now_s: float) -> bool:
        """Finds a slot for the request's next token, preempting the latest admitted. False if that was itself."""
        assert request.table is not None
        while len(request.table.slots) * self.pool.block_size < len(request.chain.tokens):
            if not self.pool.grow(request.table):
                victim = self._running.pop()
                self._release(victim, now_s)
                self._waiting.add_preempted(victim)
                self.preemptions += 1
                if victim is request:
                    return False
        return True

    def _plan_chunk(self, step: Step, request: Request, budget: int, now_s: float) -> int:
        assert request.table is not None
        start = request.computed_tokens
        tokens = request.chain.tokens[start : start + budget]
        request.computed_tokens += len(tokens)
        samples = request.computed_tokens == len(request.chain.tokens)
        step.plan.chunks.append(Chunk(tokens, start, request.table.slots, request.sampling if samples else None))
        if samples:
            step.sampled.append(request)
        full_blocks = request.computed_tokens // self.pool.block_size
        if full_blocks > len(request.table.blocks):
            self.pool.store(request.table, request.chain, full_blocks, now_s)
        return len(tokens)

    def _crowded_out(self, request: Request, now_s: float) -> Output:
        """Ends a request whose room was taken by pins made after it arrived."""
        self._finish(request, now_s)
        if len(request.chain.tokens) > request.prompt_tokens:
            return Output(request, finish_reason="length")
        pinned_tokens = self.pins.pinned_blocks * self.pool.block_size
        message = f"the prompt's {request.prompt_tokens} tokens do not fit beside {pinned_tokens} pinned ones"
        return Output(request, error=RequestError(message, code="context_length_exceeded"))

    def _finish(self, request: Request, now_s: float) -> None:
        request.finished = True
        self._release(request, now_s)
        if request.pin:
            self.pins.cancel(request.pin, now_s)

    def _release(self, request: Request, now_s: float) -> None:
        if request.table:
            self.pool.release(request.table, request.prompt_tokens, now_s)
            request.table = None
