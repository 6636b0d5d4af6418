"""What the scheduler asks of the model in one step. Plain data, so that either side can be replaced."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct


class Sampling(Struct, frozen=True):
    """How to choose a token. The draw depends only on `seed` and the token's position, never on the batch."""

    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 is no limit
    seed: int = 0  # 0 <= seed < 2**64


class Chunk(Struct):
    """Consecutive tokens of one request. The KV of the `start` tokens before them is already in its blocks."""

    tokens: Sequence[int]
    start: int
    block_ids: list[int]  # covers at least start + len(tokens) positions; read only
    sampling: Sampling | None  # None when more of the prompt follows


class Plan(Struct):
    """One step, run in this order: offloads, restores, chunks.

    Within each layer, every chunk's KV is written before any chunk attends, so a chunk may read blocks that an
    earlier chunk of the same plan fills.
    """

    chunks: list[Chunk] = []
    offloads: list[tuple[int, int]] = []  # (device block, host block)
    restores: list[tuple[int, int]] = []  # (host block, device block)


class Runner(Protocol):
    """The model and its KV memory."""

    device_blocks: int
    host_blocks: int
    max_context_tokens: int
    vocab_size: int
    eos_token_ids: frozenset[int]

    def run(self, plan: Plan) -> list[int]:
        """The sampled token of each chunk that has `sampling`, in order."""
