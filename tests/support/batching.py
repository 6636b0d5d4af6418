"""A model of vLLM's scheduler and prefix cache, with its own hashing and eviction. It has no clock and no I/O.

As in vLLM's v1 scheduler: running requests come first in each step's token budget, long prompts are prefilled in
chunks, KV is taken block by block as a request grows, and the newest request is preempted when none is left.
"""

from collections import Counter, OrderedDict, deque

BLOCK_SIZE, STEP_TOKENS, MAX_RUNNING = 64, 8192, 256


class Sequence:
    def __init__(self, tokens, max_tokens):
        self.tokens, self.max_tokens = tokens, max_tokens
        self.keys, key = [], 0
        for end in range(BLOCK_SIZE, len(tokens) + 1, BLOCK_SIZE):
            key = hash((key, *tokens[end - BLOCK_SIZE : end])) % (1 << 63)
            self.keys.append(key)
        self.cached_tokens = None  # at its first admission
        self.output_tokens = 0
        self.computed_tokens = 0
        self.own_blocks = 0  # beyond the prompt's full blocks

    @property
    def length(self):
        return len(self.tokens) + self.output_tokens


class Batcher:
    def __init__(self, cache_tokens):
        self.capacity_blocks = self.free_blocks = cache_tokens // BLOCK_SIZE  # idle cached blocks count as free
        self.waiting, self.running = deque(), {}
        self.events = []
        self._users = Counter()
        self._idle = OrderedDict()

    def plan(self):
        """The tokens of prefill in the next step, and the sequences that get an output token from it."""
        budget, prefill_tokens, sampled = STEP_TOKENS, 0, []
        batch, preempted = deque(self.running), False
        while budget > 0 and (batch or (not preempted and self._admit(batch))):
            sequence = batch.popleft()
            while sequence in self.running and not self._grow(sequence):
                victim = batch.pop() if batch else sequence
                self.remove(victim)
                self.waiting.appendleft(victim)
                preempted = True
            if sequence not in self.running:
                break
            count = min(budget, sequence.length - sequence.computed_tokens)
            sequence.computed_tokens += count
            budget -= count
            prefill_tokens += count if count > 1 else 0
            if sequence.computed_tokens == sequence.length:
                sampled.append(sequence)
        return prefill_tokens, sampled

    def remove(self, sequence):
        if sequence not in self.running:
            if sequence in self.waiting:
                self.waiting.remove(sequence)
            return
        del self.running[sequence]
        self.free_blocks += sequence.own_blocks
        sequence.own_blocks = 0
        for key in reversed(sequence.keys):
            self._users[key] -= 1
            if not self._users[key]:
                del self._users[key]
                self._idle[key] = None
                self.free_blocks += 1

    def reset(self):
        self._idle.clear()
        self.events.append({"type": "AllBlocksCleared"})

    def _admit(self, batch):
        if not self.waiting or len(self.running) >= MAX_RUNNING:
            return False
        sequence = self.waiting[0]
        keys, unused = sequence.keys, [key for key in sequence.keys if key not in self._users]
        if len(unused) + self._own_blocks(sequence) > self.free_blocks:
            return False
        held = len(keys) - len(unused)
        while held < len(keys) and keys[held] in self._idle:
            held += 1
        for key in unused:
            self._idle.pop(key, None)
        self._users.update(keys)
        self._take(len(unused))
        sequence.computed_tokens = BLOCK_SIZE * min(held, (len(sequence.tokens) - 1) // BLOCK_SIZE)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed_tokens
        if held < len(keys):
            stored = {"type": "BlockStored", "block_hashes": keys[held:], "block_size": BLOCK_SIZE, "medium": "GPU"}
            stored["parent_block_hash"] = keys[held - 1] if held else None
            stored["token_ids"] = sequence.tokens[held * BLOCK_SIZE : len(keys) * BLOCK_SIZE]
            self.events.append(stored)
        self.running[self.waiting.popleft()] = None
        batch.append(sequence)
        return True

    def _own_blocks(self, sequence):
        return -(-sequence.length // BLOCK_SIZE) - len(sequence.keys)

    def _grow(self, sequence):
        lacking = self._own_blocks(sequence) - sequence.own_blocks
        if lacking > self.free_blocks:
            return False
        if lacking:
            sequence.own_blocks += lacking
            self._take(lacking)
        return True

    def _take(self, blocks):
        self.free_blocks -= blocks
        if evicted := [self._idle.popitem(last=False)[0] for _ in range(len(self._idle) - self.free_blocks)]:
            self.events.append({"type": "BlockRemoved", "block_hashes": evicted, "medium": "GPU"})
