"""A model of a stock engine: continuous batching, chunked prefill, first come first served, and an LRU cache.

It reserves a request's whole KV at admission, and so never preempts. The host tier is an LRU too.
"""

from collections import OrderedDict, deque
from itertools import takewhile

from worker.protocol.feed import Announcement, Load, Moves, Tier

from ...scheduling.request import TokenizedRequest
from .clock import Clock
from .engine import STEP_TOKENS, Call, Publisher, SimulatedEngine, Timing


class _Sequence:
    """One request in the engine. `own_blocks` are those that no other request can share: its end, and its output."""

    __slots__ = (
        "cached_tokens",
        "call",
        "hashes",
        "left_tokens",
        "own_blocks",
        "position",
        "prefill_s",
        "prompt_tokens",
    )

    def __init__(self, call: Call, block_size: int) -> None:
        self.call = call
        self.hashes = call.request.chains(block_size)[0].hashes
        self.prompt_tokens = call.request.tokens
        self.left_tokens = call.output_tokens
        all_blocks = (self.prompt_tokens + self.left_tokens + block_size - 1) // block_size
        self.own_blocks = all_blocks - len(self.hashes)
        self.cached_tokens = 0
        self.position = 0  # how far its prefill has come
        self.prefill_s = 0.0


class StockEngine(SimulatedEngine):
    """The engine of `--engine stock`, which stands for vLLM or SGLang."""

    def __init__(self, clock: Clock, timing: Timing, publish: Publisher, worker: Announcement) -> None:
        super().__init__(clock, timing, publish)
        self._block_size = block_size = worker.block_size
        self._host_blocks = worker.host_capacity_tokens // block_size
        self._host: OrderedDict[int, None] = OrderedDict()
        self._restored_tokens = 0  # in the step that is being planned
        self._free_blocks = worker.capacity_tokens // block_size  # those of idle blocks included
        self._references: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._waiting: deque[_Sequence] = deque()
        self._waiting_tokens = 0
        self._prefilling: deque[_Sequence] = deque()
        self._decoding: list[_Sequence] = []
        # As in vLLM, these count a request's prefill only when the request ends.
        self._prefills = 0
        self._prefill_tokens = 0
        self._prefill_s = 0.0

    def load(self) -> Load:
        return Load(
            waiting=len(self._waiting),
            running=len(self._prefilling) + len(self._decoding),
            free_tokens=max(0, self._free_blocks) * self._block_size,
            waiting_tokens=self._waiting_tokens,
            prefills=self._prefills,
            prefill_tokens=self._prefill_tokens,
            prefill_s=self._prefill_s,
        )

    def held_tokens(self, request: TokenizedRequest) -> int:
        hashes = request.chains(self._block_size)[0].hashes
        return self._block_size * len(list(takewhile(self._holds, hashes)))

    def take_copy(self, request: TokenizedRequest, start: int, end: int) -> None:
        if self.held_tokens(request) < start:
            return
        moves: Moves = {}
        for block_hash in reversed(request.chains(self._block_size)[0].hashes[: end // self._block_size]):
            if block_hash in self._host:
                self._host.move_to_end(block_hash)
            elif not self._holds(block_hash):
                self._offload(block_hash, moves)
        self._publish(moves)

    def _holds(self, block_hash: int) -> bool:
        return block_hash in self._references or block_hash in self._idle or block_hash in self._host

    def _offload(self, block_hash: int, moves: Moves) -> None:
        self._host[block_hash] = None
        moves[block_hash] = Tier.HOST
        if len(self._host) > self._host_blocks:
            moves[self._host.popitem(last=False)[0]] = None

    def _enqueue(self, call: Call) -> None:
        self._waiting.append(_Sequence(call, self._block_size))
        self._waiting_tokens += call.request.tokens

    def _plan(self) -> tuple[float, int] | None:
        context_tokens = sum(sequence.prompt_tokens for sequence in self._decoding)
        seconds = self._timing.step_s + self._timing.decode_s(len(self._decoding), context_tokens)
        budget = STEP_TOKENS - len(self._decoding)
        index = 0
        while budget > 0 and (index < len(self._prefilling) or self._admit()):
            sequence = self._prefilling[index]
            end = min(sequence.prompt_tokens, sequence.position + budget)
            seconds += self._timing.prefill_s(sequence.position, end)
            budget -= end - sequence.position
            sequence.position = end
            index += 1
        seconds += self._timing.restore_s * self._restored_tokens
        self._restored_tokens = 0
        for sequence in self._prefilling:
            sequence.prefill_s += seconds
        if index:
            return seconds, 1
        if not self._decoding:
            return None
        return seconds, min(sequence.left_tokens for sequence in self._decoding)

    def _commit(self, repeats: int) -> None:
        for sequence in self._decoding:
            sequence.left_tokens -= repeats
        while self._prefilling and self._prefilling[0].position == self._prefilling[0].prompt_tokens:
            sequence = self._prefilling.popleft()
            sequence.left_tokens -= 1
            self._decoding.append(sequence)
            sequence.call.first_token(sequence.cached_tokens)
        finished = [sequence for sequence in self._decoding if not sequence.left_tokens]
        for sequence in finished:
            self._decoding.remove(sequence)
            self._release(sequence)
            sequence.call.end()

    def _admit(self) -> bool:
        """A request too large for the cache still runs, alone."""
        if not self._waiting:
            return False
        sequence = self._waiting[0]
        unused = [block_hash for block_hash in sequence.hashes if block_hash not in self._references]
        if len(unused) + sequence.own_blocks > self._free_blocks and (self._prefilling or self._decoding):
            return False
        self._free_blocks -= len(unused) + sequence.own_blocks
        hit_tokens = self.held_tokens(sequence.call.request)
        moves: Moves = {}
        for block_hash in unused:
            if block_hash in self._idle:
                del self._idle[block_hash]
            else:
                moves[block_hash] = Tier.DEVICE
                if block_hash in self._host:
                    del self._host[block_hash]
                    self._restored_tokens += self._block_size
        last = sequence.prompt_tokens - 1
        sequence.cached_tokens = sequence.position = last if sequence.call.is_received else min(hit_tokens, last)
        for block_hash in sequence.hashes:
            self._references[block_hash] = self._references.get(block_hash, 0) + 1
        while len(self._idle) > max(0, self._free_blocks):
            evicted, _ = self._idle.popitem(last=False)
            self._offload(evicted, moves)
        if moves:
            self._publish(moves)
        self._waiting_tokens -= sequence.prompt_tokens
        self._prefilling.append(self._waiting.popleft())
        return True

    def _release(self, sequence: _Sequence) -> None:
        self._prefills += 1
        self._prefill_tokens += sequence.prompt_tokens - sequence.cached_tokens
        self._prefill_s += sequence.prefill_s
        self._free_blocks += sequence.own_blocks
        for block_hash in reversed(sequence.hashes):
            count = self._references.pop(block_hash) - 1
            if count:
                self._references[block_hash] = count
            else:
                self._idle[block_hash] = None
                self._free_blocks += 1
