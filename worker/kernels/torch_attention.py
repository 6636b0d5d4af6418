"""Paged attention in plain torch: gather each context, then attend over sequences of like shape together."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .paged import Paging, layer_rows, upload

# Sequences that share a prefix each gather their own copy of it, so the cache's size does not bound a gather.
GATHER_TOKENS = 8192


class _Batch(Struct):
    """Sequences with equally many new tokens, their contexts padded to the longest."""

    sequences: int
    tokens: Tensor  # [sequences * query_tokens], into the step's tokens
    slots: Tensor  # [sequences * context_tokens]
    bias: Tensor | None  # [sequences, 1, query_tokens, context_tokens]; None when plain causality is enough


class TorchAttention:
    def __init__(self, cache: Tensor, paging: Paging, heads: int) -> None:
        self._cache = cache
        self._heads = heads
        self._new_slots = paging.slots(cache, paging.token_spans, paging.positions)
        self._batches = [_prepare(cache, paging, spans) for spans in like_spans(paging)]

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        key_rows, value_rows = layer_rows(self._cache, layer)
        key_rows.index_put_((self._new_slots,), keys)
        value_rows.index_put_((self._new_slots,), values)

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        key_rows, value_rows = layer_rows(self._cache, layer)
        if len(self._batches) == 1:
            return self._attend_batch(self._batches[0], queries, key_rows, value_rows)
        attended = queries.new_empty(queries.shape)
        for batch in self._batches:
            attended[batch.tokens] = self._attend_batch(batch, queries[batch.tokens], key_rows, value_rows)
        return attended

    def _attend_batch(self, batch: _Batch, queries: Tensor, key_rows: Tensor, value_rows: Tensor) -> Tensor:
        _, kv_heads, head_dim = key_rows.shape
        context_shape = (batch.sequences, -1, kv_heads, head_dim)
        keys = key_rows.index_select(0, batch.slots).view(context_shape).transpose(1, 2)
        values = value_rows.index_select(0, batch.slots).view(context_shape).transpose(1, 2)
        if len(queries) == batch.sequences:
            # With one token each, the heads of a group pose as the queries of one head, and share its reads.
            grouped = queries.view(batch.sequences, kv_heads, -1, head_dim)
            return scaled_dot_product_attention(grouped, keys, values, batch.bias).reshape(queries.shape)
        by_head = queries.view(batch.sequences, -1, self._heads, head_dim).transpose(1, 2)
        attended = scaled_dot_product_attention(
            by_head, keys, values, batch.bias, is_causal=batch.bias is None, enable_gqa=True
        )
        return attended.transpose(1, 2).reshape(queries.shape)


def like_spans(paging: Paging) -> Iterator[list[int]]:
    """Split a step's spans into batches, each in order, such that padding at most doubles any context."""
    classes: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
    for span, (queries, context) in enumerate(
        zip(paging.query_tokens.tolist(), paging.context_tokens.tolist(), strict=True)
    ):
        classes[queries, context.bit_length()].append(span)
    for (_, context_bits), spans in classes.items():
        size = max(1, GATHER_TOKENS >> context_bits)
        for first in range(0, len(spans), size):
            yield spans[first : first + size]


def _prepare(cache: Tensor, paging: Paging, members: list[int]) -> _Batch:
    spans = np.array(members, dtype=np.int64)[:, None]
    starts, contexts = paging.starts[spans], paging.context_tokens[spans]
    query_offsets = np.arange(paging.query_tokens[members[0]])
    key_positions = np.arange(contexts.max())

    bias = None
    all_cold = not starts.any()
    all_visible = len(query_offsets) == 1 and contexts.min() == contexts.max()
    if not (all_cold or all_visible):
        query_positions = upload(starts + query_offsets, cache.device)
        hidden = upload(key_positions, cache.device) > query_positions[:, None, :, None]
        bias = cache.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)

    # Padding repeats the sequence's last token: a masked NaN from an unwritten slot would still spoil the sum.
    slots = paging.slots(cache, spans, np.minimum(key_positions, contexts - 1))
    tokens = upload(paging.first_tokens[spans] + query_offsets, cache.device)
    return _Batch(len(members), tokens.flatten(), slots.flatten(), bias)
