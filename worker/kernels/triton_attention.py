"""Paged attention through the Triton kernels: cuts a step into tiles, and launches them. Imports triton."""

from typing import Any

import numpy as np
import triton
from msgspec import Struct
from numpy.typing import NDArray
from torch import Tensor

from .paged import Paging, layer_rows, upload
from .triton_kernels import attend_decode, attend_prefill, write_kv

_MIN_DOT_SIZE = 16  # the smallest side that `tl.dot` takes
_PREFILL_ROWS = 64
_KEY_TILE_BYTES = 16384  # with values, two stages and the queries, within the 99 KiB that the smaller cards share
_MAX_TILE_KEYS = 64


class _Launch(Struct):
    kernel: Any
    tiles: Tensor
    tile_rows: int


class TritonAttention:
    def __init__(self, cache: Tensor, paging: Paging, heads: int) -> None:
        _, _, _, block_size, kv_heads, head_dim = cache.shape
        group = heads // kv_heads
        padded_dim = _dot_size(head_dim)
        self._cache = cache
        self._kv_heads = kv_heads
        self._new_slots = paging.slots(cache, paging.token_spans, paging.positions)
        self._tables = upload(paging.tables, cache.device)
        self._constants = {
            "KV_HEADS": kv_heads,
            "GROUP": group,
            "HEAD_DIM": head_dim,
            "PADDED_DIM": padded_dim,
            "BLOCK_SIZE": block_size,
            "BLOCK_STRIDE": cache.stride(0),
            "TILE_KEYS": _dot_size(min(_MAX_TILE_KEYS, _KEY_TILE_BYTES // (padded_dim * cache.element_size()))),
        }
        self._launches = [
            _Launch(kernel, upload(tiles, cache.device), tile_rows)
            for kernel, tiles, tile_rows in (
                (attend_prefill, _prefill_tiles(paging, group), _PREFILL_ROWS),
                (attend_decode, _decode_tiles(paging), _dot_size(group)),
            )
            if len(tiles)
        ]

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        tokens, kv_heads, head_dim = keys.shape
        write_kv[(tokens,)](
            keys,
            values,
            *layer_rows(self._cache, layer),
            self._new_slots,
            KEY_STRIDE=_token_stride(keys),
            VALUE_STRIDE=_token_stride(values),
            ROW_SIZE=kv_heads * head_dim,
            PADDED_ROW_SIZE=triton.next_power_of_2(kv_heads * head_dim),
            enable_fp_fusion=True,  # unused here, but Triton 3.9 warns when it is left to the default
        )

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        attended = queries.new_empty(queries.shape)
        for launch in self._launches:
            launch.kernel[(len(launch.tiles), self._kv_heads)](
                queries,
                attended,
                *layer_rows(self._cache, layer),
                self._tables,
                launch.tiles,
                QUERY_STRIDE=_token_stride(queries),
                TILE_ROWS=launch.tile_rows,
                **self._constants,
                num_warps=4,
                num_stages=2,
                enable_fp_fusion=True,
            )
        return attended


def _prefill_tiles(paging: Paging, group: int) -> NDArray[np.int64]:
    counts = np.where(paging.query_tokens > 1, -(-paging.query_tokens * group // _PREFILL_ROWS), 0)
    spans = np.repeat(np.arange(len(counts)), counts)
    # A span's last tile reads the most keys, so it starts first.
    first_pairs = (np.cumsum(counts)[spans] - 1 - np.arange(len(spans))) * _PREFILL_ROWS
    columns = (paging.first_tokens, paging.starts, paging.query_tokens, paging.table_starts)
    return np.stack([*(column[spans] for column in columns), first_pairs], axis=1)


def _decode_tiles(paging: Paging) -> NDArray[np.int64]:
    spans = np.flatnonzero(paging.query_tokens == 1)
    return np.stack([paging.first_tokens[spans], paging.starts[spans], paging.table_starts[spans]], axis=1)


def _dot_size(size: int) -> int:
    return max(_MIN_DOT_SIZE, int(triton.next_power_of_2(size)))


def _token_stride(heads: Tensor) -> int:
    assert heads[0].is_contiguous(), "a token's heads must lie side by side"
    return heads.stride(0)
