"""The engine as programs and the HTTP server see it: run prompts, and look into the cache."""

import heapq
import queue
import time
import uuid
from array import array
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from msgspec import Struct

from ..cache.blocks import TokenChain
from ..cache.pool import BlockPool
from ..cache.statistics import CacheStats
from ..protocol.errors import RequestError, SetupError
from ..protocol.feed import Load, Tier
from ..protocol.hashing import format_hash
from .loop import Deliver, StepLoop, StepObserver
from .plan import Runner, Sampling
from .request import Output, PromptRecord, Request
from .scheduler import Limits, Scheduler

RECENT_REQUESTS = 1024
RECENT_HASHES = 1 << 20
RECORD_HASHES = 16  # a record itself takes the memory of so many


class PromptBlocks(Struct):
    """A prompt's block hashes and its cache hit. `cached_tokens` is None while the request is waiting."""

    prompt_tokens: int
    cached_tokens: int | None
    block_hashes: list[str]


class CachedBlock(Struct):
    """One entry of `GET /cache/blocks`."""

    hash: str
    tier: Tier
    pinned: bool


class BlockPage(Struct):
    """One page of `GET /cache/blocks`. `next` is the cursor of the following page."""

    block_size: int
    blocks: list[CachedBlock]
    next: str | None


class Generation(Struct):
    """What `Engine.generate` returns: the new tokens, and how many prompt tokens were cached."""

    request_id: str
    tokens: list[int]
    cached_tokens: int


class EngineParts(Struct, frozen=True):
    """What an `Engine` is built from: a loaded model, and a block pool and limits that fit it."""

    runner: Runner
    pool: BlockPool
    limits: Limits


class CacheReset(Struct):
    """The reply of `POST /reset_prefix_cache`."""

    success: bool  # false if running requests keep blocks cached; pinned blocks do not count
    dropped_blocks: int
    kept_blocks: int


class Engine:
    """A model with a prefix cache. Every method may be called from any thread."""

    def __init__(self, runner: Runner, pool: BlockPool, limits: Limits, observer: StepObserver | None = None) -> None:
        self.runner = runner
        self.block_size = pool.block_size
        self.loop = StepLoop(runner, Scheduler(pool, limits), observer)
        self._recent: OrderedDict[str, list[PromptRecord]] = OrderedDict()
        self._recent_hashes = 0

    def close(self) -> None:
        self.loop.close()

    @property
    def failure(self) -> str | None:
        """Why the step loop has stopped or hangs, or None while it runs."""
        return self.loop.problem

    def abort(self, requests: list[Request]) -> None:
        self.loop.abort(requests)

    def current_load(self) -> Load:
        with self.loop.scheduler() as scheduler:
            return scheduler.load()

    def reset_cache(self) -> CacheReset:
        """Drops every cached block that no request or pin refers to."""
        with self.loop.scheduler() as scheduler:
            dropped_blocks = self.loop.reset()
            kept = scheduler.pool.cached
            only_pins_remain = all(block_hash in scheduler.pins for block_hash in kept)
            return CacheReset(only_pins_remain, dropped_blocks, len(kept))

    def load_weights(self, folder: Path) -> None:
        """Replaces the weights, and drops all that the old ones computed, pins included. It waits for the result.

        Raises RequestError, with nothing changed, for weights that do not fit or while a request runs.
        """
        try:
            load = self.runner.open_weights(folder)
        except SetupError as error:
            raise RequestError(str(error), param="model_path") from None
        self.loop.between_steps(partial(self._switch_weights, load)).result()

    def _switch_weights(self, load: Callable[[], None]) -> None:
        with self.loop.scheduler() as scheduler:
            if scheduler.busy:
                message = "requests are running, and their replies would come from two sets of weights"
                raise RequestError(message, status=409, code="requests_running")
        try:
            load()
        except Exception as error:
            reason = f"loading new weights failed midway, so this worker serves no more requests: {error}"
            self.loop.fail(reason)
            raise RequestError(reason, status=500) from error
        with self.loop.scheduler() as scheduler:
            for name in list(scheduler.pins.held):
                scheduler.pins.remove(name, time.monotonic())
            self.loop.reset()

    def chain(self, tokens: Sequence[int], salt: str | None = None) -> TokenChain:
        if not tokens:
            raise RequestError("the prompt is empty", param="prompt")
        if min(tokens) < 0 or max(tokens) >= self.runner.vocab_size:
            raise RequestError(f"token ids must be from 0 to {self.runner.vocab_size - 1}", param="prompt")
        return TokenChain(tokens, self.block_size, salt)

    def submit(self, request_id: str, requests: list[Request], deliver: Deliver) -> None:
        """Starts the prompts of one API request. `deliver` is called on the step loop's thread."""
        for request in requests:
            if any(not 0 <= token < self.runner.vocab_size for token, _ in request.sampling.logit_bias):
                raise RequestError(
                    f"the keys of `logit_bias` must be token ids from 0 to {self.runner.vocab_size - 1}",
                    param="logit_bias",
                )
        prompts = [request.record for request in requests if not request.repeat]
        unnamed_pins = [request for request in requests if request.pin_spec and request.pin_spec.name is None]
        pinned_hashes = {block_hash for request in unnamed_pins for block_hash in request.pin_hashes}
        with self.loop.scheduler() as scheduler:
            if pinned_hashes:  # together, or a batch's later pins would displace its earlier ones
                scheduler.pins.check_unnamed(pinned_hashes)
            self.loop.submit(requests, deliver)
            self._forget(request_id)
            self._recent[request_id] = prompts
            self._recent_hashes += _size_in_hashes(prompts)
            while len(self._recent) > RECENT_REQUESTS or (self._recent_hashes > RECENT_HASHES and self._recent):
                self._forget(next(iter(self._recent)))

    def generate(self, tokens: Sequence[int], max_tokens: int, *, salt: str | None = None) -> Generation:
        """Continues `tokens` greedily for exactly `max_tokens` tokens, and waits for the result."""
        if max_tokens < 1:
            raise RequestError("max_tokens must be at least 1", param="max_tokens")
        request_id = uuid.uuid4().hex
        request = Request(self.chain(tokens, salt), sampling=Sampling(temperature=0), max_tokens=max_tokens)
        outputs: queue.SimpleQueue[Output] = queue.SimpleQueue()
        self.submit(request_id, [request], outputs.put)
        try:
            while True:
                output = outputs.get()
                if output.finish_reason:
                    break
                if output.error:
                    raise output.error
        finally:
            self.loop.abort([request])
        assert request.hit is not None
        return Generation(request_id, request.chain.tokens[request.prompt_tokens :].tolist(), request.hit.tokens)

    def lookup(self, tokens: Sequence[int], *, salt: str | None = None) -> PromptBlocks:
        """What the prompt would hit now. Changes nothing, not even the eviction order."""
        chain = self.chain(tokens, salt)
        with self.loop.scheduler() as scheduler:
            cached_tokens = len(scheduler.lookup(chain)) * self.block_size
        return PromptBlocks(len(tokens), cached_tokens, [format_hash(block_hash) for block_hash in chain.hashes])

    def request_blocks(self, request_id: str) -> PromptBlocks | None:
        """The full prompt blocks of a running or recent request, and what it hit."""
        with self.loop.scheduler():
            prompts = self._recent.get(request_id)
        if prompts is None:
            return None
        hits = [prompt.cached_tokens for prompt in prompts if prompt.cached_tokens is not None]
        return PromptBlocks(
            sum(prompt.prompt_tokens for prompt in prompts),
            sum(hits) if hits else None,
            [format_hash(block_hash) for prompt in prompts for block_hash in prompt.hashes],
        )

    def cached_blocks(self, cursor: str | None = None, limit: int = 1000) -> BlockPage:
        """One page of the cache, in hash order, so that a block cached throughout is listed exactly once."""
        try:
            after = int(cursor, 16) if cursor else -1
        except ValueError:
            raise RequestError("cursor must be the `next` of an earlier page", param="cursor") from None
        if limit < 1:
            raise RequestError("limit must be at least 1", param="limit")
        with self.loop.scheduler() as scheduler:
            hashes = array("Q", scheduler.pool.cached)
        page = heapq.nsmallest(limit + 1, (block_hash for block_hash in hashes if block_hash > after))
        with self.loop.scheduler() as scheduler:
            blocks = []
            for block_hash in page[:limit]:
                block = scheduler.pool.cached.get(block_hash)
                if block:  # it may have been evicted since the hashes were copied
                    blocks.append(CachedBlock(format_hash(block_hash), block.tier, block_hash in scheduler.pins))
        return BlockPage(self.block_size, blocks, format_hash(page[limit - 1]) if len(page) > limit else None)

    def eviction_order(self) -> list[str]:
        """The hashes of the device's unused blocks, the next to leave first."""
        with self.loop.scheduler() as scheduler:
            return [format_hash(block.hash) for block in scheduler.pool.eviction_order()]

    def stats(self) -> CacheStats:
        with self.loop.scheduler() as scheduler:
            return scheduler.hits.stats(scheduler.pins.pinned_blocks, time.monotonic())

    def _forget(self, request_id: str) -> None:
        self._recent_hashes -= _size_in_hashes(self._recent.pop(request_id, []))


def _size_in_hashes(prompts: list[PromptRecord]) -> int:
    return sum(len(prompt.hashes) + RECORD_HASHES for prompt in prompts)
