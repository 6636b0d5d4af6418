"""The layout of the paged KV cache, and the interface that its torch and Triton versions share.

The cache is one contiguous tensor, `[blocks, layers, 2, block_size, kv_heads, head_dim]`, keys before values. All
layers of a block lie together, so a block moves to another tier in one copy. Slots that no token has filled may hold
anything, NaN included: no implementation reads them.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray
from torch import Tensor


class Span(Struct):
    """One sequence's share of a step: `query_tokens` new tokens after `start` cached ones."""

    start: int
    query_tokens: int
    block_ids: Sequence[int]


class PagedAttention(Protocol):
    """One step's access to the cache. Tensors hold the spans' new tokens end to end: `[tokens, heads, head_dim]`."""

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """Store the new tokens' keys and values."""

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        """Causal attention of each new token over its sequence. Follows the layer's `write`."""


class Paging:
    """Where the spans' tokens lie, as flat host arrays with one entry per span."""

    def __init__(self, spans: Sequence[Span], block_size: int) -> None:
        self.starts = np.array([span.start for span in spans], dtype=np.int64)
        self.query_tokens = np.array([span.query_tokens for span in spans], dtype=np.int64)
        self.context_tokens = self.starts + self.query_tokens
        self.first_tokens = np.cumsum(self.query_tokens) - self.query_tokens

        # The block tables lie end to end, so a long sequence pads no other.
        table_lengths = np.array([len(span.block_ids) for span in spans], dtype=np.int64)
        assert (table_lengths * block_size >= self.context_tokens).all(), "a span's blocks do not cover its tokens"
        self.tables = np.concatenate([span.block_ids for span in spans], dtype=np.int64)
        self.table_starts = np.cumsum(table_lengths) - table_lengths

        # These two have one entry per new token instead.
        self.token_spans = np.repeat(np.arange(len(spans)), self.query_tokens)
        self.positions = np.arange(len(self.token_spans)) + (self.starts - self.first_tokens)[self.token_spans]

    def slots(self, cache: Tensor, spans: NDArray[np.int64], positions: NDArray[np.int64]) -> Tensor:
        """The rows of `layer_rows` that hold these positions of these spans. The two arrays broadcast."""
        _, layers, _, block_size, _, _ = cache.shape
        blocks = self.tables[self.table_starts[spans] + positions // block_size]
        return upload(blocks * (layers * 2 * block_size) + positions % block_size, cache.device)


Backend = Callable[[Tensor, Paging, int], PagedAttention]
"""Prepares a step from the cache, its paging, and the number of query heads."""


def layer_rows(cache: Tensor, layer: int) -> tuple[Tensor, Tensor]:
    """A layer's keys and values as `[rows, kv_heads, head_dim]` views, in which a token has the same slot always."""
    _, _, _, block_size, kv_heads, head_dim = cache.shape
    rows = cache.view(-1, kv_heads, head_dim)
    return rows[2 * layer * block_size :], rows[(2 * layer + 1) * block_size :]


def upload(array: NDArray[np.int64], device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)
