"""What the scheduler asks of the model in one step. Plain data, so that either side can be replaced."""

import struct
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from msgspec import Struct

from ..protocol.feed import Tier

NO_TOKEN = -1  # sampled from logits that were not finite
_MIN_TEMPERATURE = 1e-5  # anything lower is greedy
_MAX_TEMPERATURE = 1e30  # finite in float32
_MAX_TOP_K = 2**31


class Sampling(Struct, frozen=True, dict=True):
    """How to choose a token. The draw depends only on `seed` and the token's position, never on the batch."""

    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 is no limit
    seed: int = 0  # 0 <= seed < 2**64
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    logprobs: int | None = None  # how many of the likeliest tokens to report beside the chosen one

    @property
    def penalized(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @cached_property
    def record(self) -> bytes:
        """The settings as a row of `sampler.RECORD`, so that a batch's table is one join."""
        return struct.pack(
            "=Qq3d",
            self.seed,
            min(self.top_k or _MAX_TOP_K, _MAX_TOP_K),
            min(self.temperature, _MAX_TEMPERATURE) if self.temperature >= _MIN_TEMPERATURE else 0,
            self.top_p,
            self.min_p,
        )


class History(Struct):
    """What the penalties count. `tokens` holds at least those before the chunk's last; read only."""

    tokens: Sequence[int]
    prompt_tokens: int
    prompt_mask: Any = None  # the runner's own: which tokens the prompt has, on the device


class Chunk(Struct, gc=False):
    """Consecutive tokens of one request. The KV of the `start` tokens before them is already in its blocks.

    `tokens` and `block_ids` are lists, or arrays of 32-bit integers.
    """

    tokens: Sequence[int]
    start: int
    block_ids: Sequence[int]  # covers at least start + len(tokens) positions; read only
    sampling: Sampling | None  # None when more of the prompt follows
    # With overlapped steps, a decode's token may not have reached the host yet. This is then its index among the
    # previous step's sampled tokens, and the device fills it in.
    source: int = -1
    history: History | None = None  # given when the sampling is penalized
    mask: bytes | None = None  # under a grammar: a bit for each token that may be sampled, the lowest bit first


class Plan(Struct):
    """One step, run in this order: offloads, restores, chunks.

    Within each layer, every chunk's KV is written before any chunk attends, so a chunk may read blocks that an
    earlier chunk of the same plan fills.
    """

    chunks: list[Chunk] = []
    offloads: list[tuple[int, int]] = []  # (device block, host block)
    restores: list[tuple[int, int]] = []  # (host block, device block)


class Logprobs(Struct):
    """From the model's own distribution, before any bias, penalty or temperature."""

    chosen: float
    top: list[tuple[int, float]]


class Sampled(Struct):
    """The token of each chunk that has `sampling`, in order; and by that order, the logprobs that were asked for."""

    tokens: list[int] = []
    logprobs: dict[int, Logprobs] = {}


class Compute(Struct, frozen=True):
    """How the model runs. `fallbacks` says why each faster path was given up at start-up."""

    device: str
    dtype: str
    path: str
    fallbacks: tuple[str, ...] = ()


class Runner(Protocol):
    """The model and its KV memory."""

    device_blocks: int
    host_blocks: int
    max_context_tokens: int
    vocab_size: int
    eos_token_ids: frozenset[int]
    compute: Compute
    block_bytes: int
    kv_identity: str  # equal only where the same tokens give the same KV, in the same layout
    overlaps: bool  # whether `launch` returns before its step has run, so the next can be planned meanwhile

    def launch(self, plan: Plan) -> Callable[[], Sampled]:
        """Starts a step, and returns the call that waits for it. Steps run in the order of their launches."""

    def read_blocks(self, places: Sequence[tuple[Tier, int]]) -> list[bytes]:
        """The KV in these slots, as every step that has been launched leaves it."""

    def write_host_blocks(self, slots: Sequence[int], blocks: Sequence[bytes]) -> None:
        """Fills host slots, after every step that has been launched."""

    def open_weights(self, folder: Path) -> Callable[[], None]:
        """Checks that they fit this model, or raises SetupError. The call that it returns loads them, between steps."""
