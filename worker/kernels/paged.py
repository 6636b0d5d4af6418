"""The layout of the paged KV cache and of a step, and the interface that the torch and Triton kernels share.

The cache is one contiguous tensor, `[blocks, layers, 2, block_size, kv_heads, head_dim]`, keys before values. All
layers of a block lie together, so a block moves to another tier in one copy. Slots that no token has filled may hold
anything, NaN included: no implementation reads them.
"""

import struct
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, Protocol

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray
from torch import Tensor

from ..engine.plan import Chunk

BATCH_COLUMNS = 4


class Paging:
    """A step's chunks as flat host arrays. The block tables lie end to end, so a long sequence pads no other."""

    def __init__(self, chunks: Sequence[Chunk], block_size: int) -> None:
        tokens = [chunk.tokens for chunk in chunks]
        tables = [chunk.block_ids for chunk in chunks]
        count = len(chunks)
        self.tables = _joined(tables)
        self.tokens = _joined(tokens)

        # One entry per chunk.
        starts = [chunk.start for chunk in chunks]
        sources = [chunk.source for chunk in chunks]
        packed = struct.pack(f"{4 * count}q", *map(len, tokens), *map(len, tables), *starts, *sources)
        columns = np.frombuffer(packed, np.int64).reshape(4, count)
        self.query_tokens, table_lengths, self.starts, self.sources = columns
        self.first_tokens, self.table_starts = columns[:2].cumsum(1) - columns[:2]
        self.context_tokens = self.starts + self.query_tokens
        assert (table_lengths * block_size >= self.context_tokens).all(), "a chunk's blocks do not cover its tokens"

        # One entry per new token.
        self.token_chunks = np.arange(count)
        self.positions = self.starts
        if len(self.tokens) > count:
            self.token_chunks = self.token_chunks.repeat(self.query_tokens)
            self.positions = np.arange(len(self.tokens)) + (self.starts - self.first_tokens)[self.token_chunks]

    def pack(self, rows: int) -> NDArray[np.int32]:
        """What `Batch.of` reads, with the tokens padded to `rows`."""
        count = len(self.tokens)
        width = _aligned(rows)
        packed = np.empty(BATCH_COLUMNS * width + len(self.tables), dtype=np.int32)
        columns = packed[: BATCH_COLUMNS * width].reshape(BATCH_COLUMNS, width)
        columns[:, count:] = ((0,), (-1,), (-1,), (0,))
        columns[0, :count] = self.tokens
        columns[1, :count] = self.sources[self.token_chunks]
        columns[2, :count] = self.positions
        columns[3, :count] = self.table_starts[self.token_chunks]
        packed[BATCH_COLUMNS * width :] = self.tables
        return packed


class Batch(Struct):
    """A step on the device, as views of one int32 buffer. All but `tables` have one entry per token."""

    tokens: Tensor
    sources: Tensor
    positions: Tensor  # -1 marks padding, which reads and writes no KV
    table_starts: Tensor
    tables: Tensor

    @classmethod
    def of(cls, packed: Tensor, rows: int) -> "Batch":
        end = BATCH_COLUMNS * _aligned(rows)
        tokens, sources, positions, table_starts = packed[:end].view(BATCH_COLUMNS, -1)[:, :rows].unbind()
        return cls(tokens, sources, positions, table_starts, packed[end:])

    @classmethod
    def upload(cls, paging: Paging, device: torch.device) -> "Batch":
        return cls.of(upload(paging.pack(len(paging.tokens)), device), len(paging.tokens))


class Rotation(Struct):
    """RoPE for a step's tokens, as `[tokens, 1, head_dim]`. Element `i` of a head pairs with `i + head_dim / 2`."""

    cos: Tensor
    sin: Tensor  # negated in a head's first half


class Norm(Struct):
    """The parameters of an RMSNorm."""

    weight: Tensor
    eps: float


class Kernels(Protocol):
    """One step's operations other than matrix products. Tensors hold the chunks' new tokens end to end."""

    def add_norm(self, update: Tensor, residual: Tensor, norm: Norm) -> Tensor:
        """Adds `update` to `residual` in place, and returns the RMSNorm of the sum."""

    def gate(self, gate_up: Tensor) -> Tensor:
        """SiLU of each row's first half, times its second."""

    def write(self, layer: int, qkv: Tensor, rotation: Rotation, head_norm: Norm | None) -> Tensor:
        """Norms and rotates the queries and keys, stores the keys and values, and returns the queries.

        `qkv` is `[tokens, heads + 2 * kv_heads, head_dim]`, and may be overwritten. `head_norm` has a row of weights
        for each query head and key head.
        """

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        """Causal attention of each new token over its sequence. Follows the layer's `write`."""


Backend = Callable[[Tensor, Paging, Batch, int], Kernels]
"""Prepares a step from the cache, the step on both sides, and the number of query heads."""


class CapturableKernels(Kernels, Protocol):
    def fix(self, prefills: int) -> Callable[[Paging], None]:
        """Makes the launches the same for every step that fits the batch and has at most so many prefills.

        The call that it returns queues such a step's plan, behind any launch that still reads the last.
        """


CapturableBackend = Callable[[Tensor, Paging, Batch, int], CapturableKernels]

Draw = Callable[[Tensor, NDArray[np.void], NDArray[np.uint64]], Tensor]
"""Chooses a token from each row of logits, by the row's `sampler.RECORD` and its stream of noise."""


def staged(values: NDArray[Any], device: torch.device) -> Tensor:
    """A host tensor whose copy to `device` is only queued. From pageable memory it might wait for the running step."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    return staged(values, device).to(device, non_blocking=True)


def _joined(parts: list[Any]) -> NDArray[np.int32]:
    """The scheduler's parts are arrays of 32-bit integers, which join without a loop over their items."""
    try:
        return np.frombuffer(b"".join(parts), np.int32)
    except TypeError:
        return np.fromiter(chain.from_iterable(parts), np.int32)


def _aligned(rows: int) -> int:
    """Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes."""
    return -(-rows // 4) * 4
