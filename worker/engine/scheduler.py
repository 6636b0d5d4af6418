"""Decides what each step computes. Pure: time is passed in, and the step loop runs the model.

A step has one token budget, shared by decode and chunked prefill. Blocks enter the cache when they are planned, and
only one prompt at a time is partly planned, so requests that arrive together compute a shared prefix once.

A prefill of several steps lets others pass if they fit in one step and share none of what it has left. They get a short
step without it, and never two in a row. So a cache hit waits for one step of a cold prompt, and not for all of it.

A request with a host hit is loading until its blocks are restored. While others run, a step restores no more tokens
than it may compute, so a long hit delays only its own request.

Steps may overlap by one: step N + 1 may be scheduled before step N is committed.
"""

import math
from array import array
from collections.abc import Mapping

from msgspec import Struct

from ..cache.blocks import Block, BlockTable, TokenChain
from ..cache.pins import Pins
from ..cache.pool import BlockPool
from ..cache.statistics import Hit, HitCounter
from ..protocol.errors import RequestError
from ..protocol.feed import Load, Tier
from ..protocol.hashing import hittable_blocks
from .plan import NO_TOKEN, Chunk, Logprobs, Plan
from .request import Output, Request
from .waiting import WaitingQueue

_PLACEHOLDER_TOKEN = array("I", [0])
_NOT_FINITE = "the model's logits for this request are not finite; in float16, try --dtype bfloat16"


class Limits(Struct, frozen=True):
    """The scheduler's bounds.

    `step_tokens` is vLLM's `max_num_batched_tokens`, and `running_requests` its `max_num_seqs`.
    """

    context_tokens: int
    step_tokens: int = 2048
    running_requests: int = 256
    waiting_requests: int = 4096
    pin_budget: float = 0.5
    step_timeout_s: float = math.inf  # a step that takes longer counts as hung


class Step(Struct):
    """A scheduled step: the plan for the model, and what `commit` needs to hand out its tokens."""

    plan: Plan
    sampled: list[Request]  # the request behind each token that the plan yields
    ended: list[Output]  # requests that ended without running
    tables: list[BlockTable] = []  # the table that each of `sampled` had when the step was planned

    @property
    def is_empty(self) -> bool:
        return not (self.plan.chunks or self.plan.offloads or self.plan.restores or self.ended)

    def add_sampled(self, request: Request, table: BlockTable) -> None:
        request.row = len(self.sampled)
        self.sampled.append(request)
        self.tables.append(table)


class Scheduler:
    """Continuous batching over one block pool: `add` requests, then `schedule` and `commit` each step."""

    def __init__(self, pool: BlockPool, limits: Limits) -> None:
        self.pool = pool
        self.limits = limits
        self.pins = Pins(pool, limits.pin_budget)
        self.hits = HitCounter(pool)
        self.preemptions = 0
        self._waiting = WaitingQueue(limits.step_tokens)
        self._running: list[Request] = []  # only the last may be partly planned
        self._loading: list[Request] = []
        self._was_passed = False  # whether the last step left out the long prefill
        self._prefills = 0
        self._prefill_tokens = 0
        self._prefill_s = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._running or self._loading or self._waiting)

    @property
    def has_queue(self) -> bool:
        return bool(self._waiting)

    def load(self) -> Load:
        """Unnamed pins are evicted on demand, so their room counts as free, and no router queues a request for it."""
        free_blocks = self.pool.free_blocks + len(self.pins.evictable_blocks())
        return Load(
            waiting=len(self._waiting),
            running=len(self._running) + len(self._loading),
            free_tokens=free_blocks * self.pool.block_size,
            waiting_tokens=sum(request.prompt_tokens for request in self._waiting),
            pinned_tokens=self.pins.named_blocks * self.pool.block_size,
            prefills=self._prefills,
            prefill_tokens=self._prefill_tokens,
            prefill_s=self._prefill_s,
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
        if request.pin_spec and request.pin_hashes:
            request.pin = self.pins.reserve(request.pin_spec, request.pin_hashes, now_s)
        cached_tokens = self.pool.estimate_match(request.chain) * self.pool.block_size
        self._waiting.add(request, request.prompt_tokens - cached_tokens)

    def abort(self, request: Request, now_s: float) -> None:
        """Safe while a step runs: the freed slots are given out by the next `schedule` at the earliest."""
        if not request.finished:
            if request in self._loading:
                self._loading.remove(request)
            elif request.table:
                self._running.remove(request)
            else:
                self._waiting.remove(request)
            self._finish(request, now_s)

    def schedule(self, now_s: float) -> Step:
        """Plans one step: running requests first, then waiting ones while the token budget and the KV last."""
        step = Step(Plan(), [], [])
        budget = self.limits.step_tokens
        preemptions = self.preemptions
        size = self.pool.block_size
        long_prefill = None
        for request in self._running:  # preemption shortens the list from its end
            if not budget:
                break
            assert request.table is not None
            known_tokens = len(request.chain.tokens)
            if request.computed_tokens == known_tokens:
                budget -= self._plan_ahead(step, request, request.table)
            elif known_tokens - request.computed_tokens > budget:
                long_prefill = request
                break
            elif len(request.table.slots) * size >= known_tokens or self._make_room(request, now_s):
                budget -= self._plan_chunk(step, request, budget, now_s)
        if long_prefill:
            self._was_passed = not self._was_passed and self._let_pass(step, long_prefill, budget, now_s)
            if not self._was_passed:
                self._plan_chunk(step, long_prefill, budget, now_s)
            budget = 0
        # A step that had to preempt has no KV to spare for a new request.
        if preemptions == self.preemptions or not self._running:
            self._start_requests(step, budget, now_s)
        step.plan.offloads, step.plan.restores = self.pool.copies.take_due()
        return step

    def commit(
        self, step: Step, tokens: list[int], now_s: float, logprobs: Mapping[int, Logprobs] | None = None
    ) -> list[Output]:
        """Appends the step's sampled tokens to their requests, and ends those that are done."""
        outputs = step.ended
        size = self.pool.block_size
        for row, (request, table, token) in enumerate(zip(step.sampled, step.tables, tokens, strict=True)):
            if request.table is not table:  # it has ended or was preempted meanwhile
                continue
            if token == NO_TOKEN:
                self.abort(request, now_s)
                outputs.append(Output(request, error=RequestError(_NOT_FINITE, status=500, code="logits_not_finite")))
                continue
            if request.pin and not request.pin.blocks:
                self.pins.activate(request.pin, table.blocks, now_s)
            known_tokens = request.chain.append(token)
            if known_tokens == request.prompt_tokens + 1:
                self._count_prefill(request, now_s)
            if not known_tokens % size and known_tokens == request.computed_tokens:  # planned ahead, and fills a block
                self.pool.store(table, request.chain, known_tokens // size, now_s)
            if request.constraint:
                request.constraint.mask = None
            output = Output(request, token)
            if logprobs:
                output.logprobs = logprobs.get(row)
            if token in request.stop_token_ids or known_tokens >= request.end_tokens:
                output.finish_reason = "stop" if token in request.stop_token_ids else "length"
                self.abort(request, now_s)
            outputs.append(output)
        return outputs

    def _start_requests(self, step: Step, budget: int, now_s: float) -> None:
        """Goes on with the loading requests, and then admits waiting ones."""
        restores = -(-self.limits.step_tokens // self.pool.block_size) if self._running else math.inf
        position = 0
        while position < len(self._loading) or (budget and self._admit_next(step, now_s)):
            request = self._loading[position]
            assert request.table is not None
            hit_blocks = len(request.table.blocks)
            restores -= self.pool.prepare(request.table, hit_blocks, restores)
            if budget and request.table.ready_blocks >= hit_blocks:
                self._running.append(self._loading.pop(position))
                budget -= self._plan_chunk(step, request, budget, now_s)
            else:
                position += 1

    def _let_pass(self, step: Step, prefill: Request, budget: int, now_s: float) -> bool:
        """Plans the requests that may pass a long prefill, each to its end. Says whether there were any."""
        left = budget
        for request in [*self._loading, *self._waiting.short_ones(budget)]:
            if request.table is None:
                if not self._may_pass(request, prefill, left):
                    continue
                if self._is_batch_full or not self._admit(request, now_s):
                    break
                self._waiting.remove(request)
                self._loading.append(request)
            assert request.table is not None
            hit_blocks = len(request.table.blocks)
            self.pool.prepare(request.table, hit_blocks, most_restores=0)
            if request.uncomputed_tokens <= left and request.table.ready_blocks >= hit_blocks:
                self._loading.remove(request)
                self._running.insert(-1, request)
                left -= self._plan_chunk(step, request, left, now_s)
        return left < budget

    def _may_pass(self, request: Request, prefill: Request, budget: int) -> bool:
        hit_blocks = self.pool.estimate_match(request.chain)
        next_block = slice(hit_blocks, hit_blocks + 1)
        shares = hit_blocks < len(request.chain.hashes) and (
            request.chain.hashes[next_block] == prefill.chain.hashes[next_block]
        )
        return not shares and request.prompt_tokens - hit_blocks * self.pool.block_size <= budget

    @property
    def _is_batch_full(self) -> bool:
        return len(self._running) + len(self._loading) >= self.limits.running_requests

    def _admit_next(self, step: Step, now_s: float) -> bool:
        """Gives the first waiting request its slots, which makes it a loading one."""
        while self._waiting and not self._is_batch_full:
            request = self._waiting.first
            if self._admit(request, now_s):
                self._waiting.remove(request)
                self._loading.append(request)
                return True
            if self._running or self._loading:
                break
            self._waiting.remove(request)
            step.ended.append(self._crowded_out(request, now_s))
        return False

    def _count_prefill(self, request: Request, now_s: float) -> None:
        assert request.hit is not None
        self._prefills += 1
        self._prefill_tokens += request.prompt_tokens - request.hit.tokens
        self._prefill_s += now_s - request.admitted_s

    def _end_tokens(self, request: Request) -> int:
        """The length at which the request stops. Raises if the context or the cache is too small for it."""
        wanted = request.prompt_tokens + (request.max_tokens or 1)
        asked = f"the prompt has {request.prompt_tokens} tokens and asks for {request.max_tokens or 1} more"
        if wanted > self.limits.context_tokens:
            raise RequestError(
                f"{asked}, but the model's context holds {self.limits.context_tokens}", code="context_length_exceeded"
            )
        if request.warming and request.pin_spec:  # the pin budget is its limit
            return wanted
        others_pinned = self.pins.named_blocks_beside(request.chain.hashes)
        room_tokens = (self.pool.device_blocks - others_pinned) * self.pool.block_size
        if wanted - 1 > room_tokens:  # the last token needs no KV
            pinned = f" beside {others_pinned * self.pool.block_size} pinned ones" if others_pinned else ""
            raise RequestError(
                f"{asked}, but the cache has room for {room_tokens} tokens{pinned}", code="context_length_exceeded"
            )
        if request.max_tokens:
            return wanted
        most_tokens = min(self.limits.context_tokens, room_tokens + 1)
        return min(most_tokens, request.prompt_tokens + (request.default_max_tokens or most_tokens))

    def _admit(self, request: Request, now_s: float) -> bool:
        size = self.pool.block_size
        matched = self.lookup(request.chain)
        host_tokens = size * sum(block.tier is Tier.HOST for block in matched)
        recoverable = self.hits.recoverable_blocks(request.chain, len(matched))
        total_blocks = -(-len(request.chain.tokens) // size)
        lacking_blocks = self.pool.lacking_blocks(matched, total_blocks)
        if lacking_blocks and not self.pins.evict_unnamed(lacking_blocks, matched, now_s):
            return False
        request.table = self.pool.acquire(matched, total_blocks, now_s)
        assert request.table is not None
        request.computed_tokens = len(matched) * size
        if request.hit is None:
            request.hit = Hit(request.computed_tokens - host_tokens, host_tokens)
            request.record.cached_tokens = request.hit.tokens
            request.admitted_s = now_s
            if not (request.warming or request.repeat):
                self.hits.record(request.prompt_tokens, request.hit, recoverable, now_s)
        return True

    def _make_room(self, request: Request, now_s: float) -> bool:
        """Finds a slot for the next token, by evicting an unnamed pin or preempting the request admitted last.

        Returns False if the request preempted was this one.
        """
        assert request.table is not None
        while len(request.table.slots) * self.pool.block_size < len(request.chain.tokens):
            if not self.pool.grow(request.table) and not self.pins.evict_unnamed(1, (), now_s):
                victim = self._running.pop()
                self._release(victim, now_s)
                self._waiting.add_preempted(victim)
                self.preemptions += 1
                if victim is request:
                    return False
        return True

    def _plan_chunk(self, step: Step, request: Request, budget: int, now_s: float) -> int:
        """Plans as many of the request's uncomputed tokens as `budget` allows, and returns their number."""
        table = request.table
        start = request.computed_tokens
        assert table is not None
        mask = request.constraint.mask if request.constraint else None
        if request.constraint and mask is None:  # the last token waits for it
            budget = min(budget, request.uncomputed_tokens - 1)
            if not budget:
                return 0
        tokens = request.chain.tokens[start : start + budget]
        end = start + len(tokens)
        request.computed_tokens = end
        if end > table.ready_blocks * self.pool.block_size:
            self.pool.prepare(table, -(-end // self.pool.block_size))
        if end == len(request.chain.tokens):
            sampling = request.sampling if end >= request.may_stop_from else request.early_sampling
            step.plan.chunks.append(Chunk(tokens, start, table.slots, sampling, -1, request.history, mask))
            step.add_sampled(request, table)
        else:
            step.plan.chunks.append(Chunk(tokens, start, table.slots, None))
        full_blocks = end // self.pool.block_size
        if full_blocks > len(table.blocks):
            self.pool.store(table, request.chain, full_blocks, now_s)
        return len(tokens)

    def _plan_ahead(self, step: Step, request: Request, table: BlockTable) -> int:
        """Plans a decode of the token that the uncommitted step is still sampling, and returns the budget used.

        That token may turn out to end the request, so this preempts nobody. A grammar needs the token itself.
        """
        start = request.computed_tokens
        if start + 1 >= request.end_tokens or request.constraint:
            return 0
        if start == len(table.slots) * self.pool.block_size and not self.pool.grow(table):
            return 0
        request.computed_tokens = start + 1
        if start >= table.ready_blocks * self.pool.block_size:
            self.pool.prepare(table, start // self.pool.block_size + 1)
        sampling = request.sampling if start + 1 >= request.may_stop_from else request.early_sampling
        step.plan.chunks.append(Chunk(_PLACEHOLDER_TOKEN, start, table.slots, sampling, request.row, request.history))
        step.add_sampled(request, table)
        return 1

    def _crowded_out(self, request: Request, now_s: float) -> Output:
        """Ends a request whose room was taken by named pins made after it arrived."""
        self._finish(request, now_s)
        if len(request.chain.tokens) > request.prompt_tokens:
            return Output(request, finish_reason="length")
        pinned_tokens = self.pins.named_blocks * self.pool.block_size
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
