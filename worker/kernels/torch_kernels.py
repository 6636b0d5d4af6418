"""The kernels in plain torch: the CPU's path, and the reference that a GPU's kernels are checked against.

Sequences of like shape attend together. In float32 on a CPU, decode reads the cache in place; everything else
gathers its contexts first.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

from .paged import Batch, Norm, Paging, Rotation, upload

# Sequences that share a prefix each gather their own copy of it, so the cache's size does not bound a gather.
GATHER_TOKENS = 8192


class TorchKernels:
    """`Kernels` in plain torch. It groups the step's sequences by shape once, for all layers."""

    def __init__(self, cache: Tensor, paging: Paging, batch: Batch, heads: int) -> None:
        self._layer_rows = _layer_rows(cache)
        self._heads = heads
        self._new_slots = upload(_slots(cache, paging, paging.token_chunks, paging.positions), cache.device)
        in_place = cache.is_cpu and cache.dtype == torch.float32
        self._groups: list[_InPlace | _Gathered] = []
        for chunks in like_chunks(paging):
            if in_place and paging.query_tokens[chunks[0]] == 1:
                self._groups.append(_InPlace(cache, paging, chunks, heads))
            else:
                self._groups.append(_Gathered(cache, paging, chunks, heads))

    def add_norm(self, update: Tensor, residual: Tensor, norm: Norm) -> Tensor:
        residual.add_(update)
        if residual.dtype != torch.float32:
            return rms_norm(residual, norm.weight.shape, norm.weight, norm.eps)
        # On a CPU `rms_norm` is some twenty operations, whose dispatch outweighs the arithmetic of a decode.
        length = torch.linalg.vector_norm(residual, dim=1, keepdim=True)
        scale = torch.addcmul(_scalar(norm.eps, residual.device), length, length, value=1 / residual.shape[1]).rsqrt_()
        return residual.mul(scale).mul_(norm.weight)

    def gate(self, gate_up: Tensor) -> Tensor:
        size = gate_up.shape[1] // 2
        gate, up = gate_up.split_with_sizes((size, size), 1)
        return silu(gate).mul_(up)

    def write(self, layer: int, qkv: Tensor, rotation: Rotation, head_norm: Norm | None) -> Tensor:
        key_rows, value_rows = self._layer_rows[layer]
        _, kv_heads, head_dim = key_rows.shape
        qk, values = qkv.split_with_sizes((self._heads + kv_heads, kv_heads), 1)
        if head_norm is not None:
            qk = rms_norm(qk, [head_dim], eps=head_norm.eps) * head_norm.weight
        rotated = qk.roll(head_dim // 2, 2).mul_(rotation.sin).addcmul_(qk, rotation.cos)
        queries, keys = rotated.split_with_sizes((self._heads, kv_heads), 1)
        key_rows.index_copy_(0, self._new_slots, keys)
        value_rows.index_copy_(0, self._new_slots, values)
        return queries

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        key_rows, value_rows = self._layer_rows[layer]
        if len(self._groups) == 1:
            return self._groups[0].attend(queries, key_rows, value_rows)
        attended = queries.new_empty(queries.shape)
        for group in self._groups:
            part = group.attend(queries.index_select(0, group.tokens), key_rows, value_rows)
            attended.index_copy_(0, group.tokens, part)
        return attended


def _layer_rows(cache: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each layer's keys and values as `[rows, kv_heads, head_dim]` views, in which a token always has one slot."""
    _, layers, _, block_size, kv_heads, head_dim = cache.shape
    rows = cache.view(-1, kv_heads, head_dim)
    views = rows.unfold(0, len(rows) - (2 * layers - 1) * block_size, block_size).movedim(3, 1).unbind()
    return list(zip(views[::2], views[1::2], strict=True))


@lru_cache(maxsize=8)
def _scalar(value: float, device: torch.device) -> Tensor:
    return torch.full((), value, dtype=torch.float32, device=device)


def like_chunks(paging: Paging) -> Iterator[list[int]]:
    """Split a step's chunks into groups, each in order, such that padding at most doubles any context."""
    classes: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
    for chunk, (queries, context) in enumerate(
        zip(paging.query_tokens.tolist(), paging.context_tokens.tolist(), strict=True)
    ):
        classes[queries, context.bit_length()].append(chunk)
    for (_, context_bits), chunks in classes.items():
        size = max(1, GATHER_TOKENS >> context_bits)
        for first in range(0, len(chunks), size):
            yield chunks[first : first + size]


def _slots(cache: Tensor, paging: Paging, chunks: NDArray[np.int64], positions: NDArray[np.int64]) -> NDArray[np.int64]:
    """The rows of a layer that hold these positions of these chunks. The two arrays broadcast."""
    _, layers, _, block_size, _, _ = cache.shape
    blocks: NDArray[np.int64] = paging.tables[paging.table_starts[chunks] + positions // block_size].astype(np.int64)
    return blocks * (layers * 2 * block_size) + positions % block_size


class _Group:
    """Sequences with equally many new tokens, their contexts padded to the longest."""

    def __init__(self, cache: Tensor, paging: Paging, members: list[int]) -> None:
        chunks = np.array(members, dtype=np.int64)[:, None]
        contexts = paging.context_tokens[chunks]
        offsets = np.arange(paging.query_tokens[members[0]])
        self.tokens = upload((paging.first_tokens[chunks] + offsets).ravel(), cache.device)
        self._sequences = len(members)
        self._query_positions = paging.starts[chunks] + offsets
        self._key_positions = np.arange(contexts.max())
        # Padding repeats the sequence's last token: a masked NaN from an unwritten slot would still spoil the sum.
        self._slots = _slots(cache, paging, chunks, np.minimum(self._key_positions, contexts - 1))

    def _bias(self, cache: Tensor, query_positions: NDArray[np.int64]) -> Tensor:
        """`[sequences, 1, queries, keys]`: minus infinity where the key comes after the query."""
        hidden = upload(self._key_positions, cache.device) > upload(query_positions, cache.device)[:, None, :, None]
        return cache.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)


class _Gathered(_Group):
    """Copies each sequence's context out of the cache, and runs torch's fused attention on the copy."""

    def __init__(self, cache: Tensor, paging: Paging, members: list[int], heads: int) -> None:
        super().__init__(cache, paging, members)
        self._index = upload(self._slots.ravel(), cache.device)
        self._mask = None
        if self._query_positions[:, 0].any():
            self._mask = self._bias(cache, np.tile(self._query_positions, heads // cache.shape[4]))

    def attend(self, queries: Tensor, key_rows: Tensor, value_rows: Tensor) -> Tensor:
        _, kv_heads, head_dim = key_rows.shape
        context_shape = (self._sequences, -1, kv_heads, head_dim)
        keys = key_rows.index_select(0, self._index).view(context_shape).transpose(1, 2)
        values = value_rows.index_select(0, self._index).view(context_shape).transpose(1, 2)
        by_head = queries.view(self._sequences, -1, *queries.shape[1:]).transpose(1, 2)
        if self._mask is None:
            attended = scaled_dot_product_attention(by_head, keys, values, is_causal=True, enable_gqa=True)
        else:
            # The heads of a group pose as further queries of one head, and share its reads.
            grouped = by_head.reshape(self._sequences, kv_heads, -1, head_dim)
            attended = scaled_dot_product_attention(grouped, keys, values, self._mask).reshape(by_head.shape)
        return attended.transpose(1, 2).reshape(queries.shape)


class _InPlace(_Group):
    """Decode with the cache as an embedding table, and each query head as a bag of its context's rows.

    A bag's weighted sum gives the attended values. The gradient of that sum with respect to its weights is the dot
    product of a vector with each of the bag's rows, which gives the scores. Neither copies a row.
    """

    def __init__(self, cache: Tensor, paging: Paging, members: list[int], heads: int) -> None:
        super().__init__(cache, paging, members)
        sequences, keys = self._slots.shape
        _, _, _, _, kv_heads, head_dim = cache.shape
        kind = np.int32 if cache.numel() // head_dim < 2**31 else np.int64
        rows = (self._slots[:, :, None] * kv_heads + np.arange(heads) // (heads // kv_heads)).astype(kind)
        bags = np.arange(sequences * heads, dtype=kind)
        self._shape = (sequences, keys, heads)
        self._by_key = torch.from_numpy(rows.ravel())  # the order in which a block lies in memory
        self._bag_by_key = torch.from_numpy(bags.reshape(sequences, 1, heads).repeat(keys, axis=1).ravel())
        self._by_bag = torch.from_numpy(rows.transpose(0, 2, 1).ravel())
        self._bag_starts = torch.from_numpy(bags * kind(keys))
        self._mask = self._bias(cache, self._query_positions)[:, 0].expand(-1, heads, -1).contiguous()

    def attend(self, queries: Tensor, key_rows: Tensor, value_rows: Tensor) -> Tensor:
        head_dim = key_rows.shape[2]
        scores = torch.ops.aten._embedding_bag_per_sample_weights_backward.default(
            queries.reshape(-1, head_dim),
            key_rows.view(-1, head_dim),
            self._by_key,
            self._bag_starts,
            self._bag_by_key,
            0,
        )
        weights = self._mask.add(scores.view(self._shape).transpose(1, 2), alpha=head_dim**-0.5).softmax(2)
        sums = torch.embedding_bag(
            value_rows.view(-1, head_dim), self._by_bag, self._bag_starts, per_sample_weights=weights.view(-1)
        )
        return sums[0].view(queries.shape)
