"""A model without torch, whose output depends on every token that it reads through a block table.

A block that is stale, misplaced or copied in the wrong order therefore changes the output.
"""

import json

from worker.engine.plan import Compute, Sampled
from worker.protocol.feed import Tier

VOCAB_SIZE = 3


def _state(before, token):
    return hash((before, token))


def expected_output(prompt, count):
    state, output = 0, []
    for token in prompt:
        state = _state(state, token)
    for _ in range(count):
        output.append(state % VOCAB_SIZE)
        state = _state(state, output[-1])
    return output


class CheckedRunner:
    max_context_tokens = 1 << 16
    vocab_size = 1 << 16
    eos_token_ids = frozenset()
    compute = Compute("cpu", "float32", "torch")
    overlaps = False
    kv_identity = "checked"

    def __init__(self, block_size, device_blocks, host_blocks=0):
        self.device_blocks, self.host_blocks = device_blocks, host_blocks
        self.computed_tokens = 0
        self.block_bytes = 40 * block_size
        self._size = block_size
        self._device = [[None] * block_size for _ in range(device_blocks)]
        self._host = [None] * host_blocks
        self._sampled = []

    def launch(self, plan):
        sampled = Sampled(self.run(plan))
        return lambda: sampled

    def run(self, plan):
        for device, host in plan.offloads:
            self._host[host] = list(self._device[device])
        for host, device in plan.restores:
            self._device[device] = list(self._host[host])
        states = [self._extend(chunk) for chunk in plan.chunks]
        self._sampled = [state % VOCAB_SIZE for state, chunk in zip(states, plan.chunks, strict=True) if chunk.sampling]
        return self._sampled

    def read_blocks(self, places):
        blocks = [(self._host if tier is Tier.HOST else self._device)[slot] for tier, slot in places]
        return [json.dumps(block).encode().ljust(self.block_bytes) for block in blocks]

    def write_host_blocks(self, slots, blocks):
        for slot, block in zip(slots, blocks, strict=True):
            self._host[slot] = json.loads(block)

    def _extend(self, chunk):
        state = 0
        for position in range(chunk.start + len(chunk.tokens)):
            block, offset = self._device[chunk.block_ids[position // self._size]], position % self._size
            if position >= chunk.start:
                token = self._sampled[chunk.source] if chunk.source >= 0 else chunk.tokens[position - chunk.start]
                block[offset] = token, _state(state, token)
                self.computed_tokens += 1
            token, stored = block[offset]
            assert stored == _state(state, token), "this KV was computed after other tokens"
            state = stored
        return state
