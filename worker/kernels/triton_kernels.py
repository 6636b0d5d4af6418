"""Launches the Triton kernels for one step. Imports triton."""

import torch
from torch import Tensor

from . import triton_attention, triton_fused
from .paged import Batch, Norm, Paging, Rotation, upload
from .tiling import MAX_SPLITS, Card, Launch, choose_tilings, padded, plan_launches

_GATE_TILE = 1024
_OPTIONS = {"enable_fp_fusion": True}  # Triton 3.9 warns when this is left to its default


class TritonKernels:
    """`Kernels` on a GPU. It plans the step's attention launches once, for all layers."""

    def __init__(self, card: Card, cache: Tensor, paging: Paging, batch: Batch, heads: int) -> None:
        _, _, _, block_size, kv_heads, head_dim = cache.shape
        self._heads, self._kv_heads, self._group, self._head_dim = heads, kv_heads, heads // kv_heads, head_dim
        self._positions = batch.positions
        self._paged = (cache, batch.positions, batch.table_starts, batch.tables)
        self._shape = {"KV_HEADS": kv_heads, "GROUP": self._group, "HEAD_DIM": head_dim}
        self._blocks = {"BLOCK_SIZE": block_size, "BLOCK_STRIDE": cache.stride(0)}
        tilings = choose_tilings(card, self._group, head_dim, cache.element_size())
        launches = plan_launches(paging, card, tilings, kv_heads, self._group)
        self._launches = [(launch, upload(launch.tiles, cache.device)) for launch in launches]

    def add_norm(self, update: Tensor, residual: Tensor, norm: Norm) -> Tensor:
        assert update.is_contiguous() and residual.is_contiguous()
        tokens, size = update.shape
        normed = torch.empty_like(update)
        warps = min(8, max(1, padded(size) // 256))  # a spare warp would reread a residual that another has updated
        triton_fused.add_norm[(tokens,)](
            update, residual, norm.weight, normed, norm.eps, size, padded(size),
            num_warps=warps, **_OPTIONS,
        )  # fmt: skip
        return normed

    def gate(self, gate_up: Tensor) -> Tensor:
        assert gate_up.is_contiguous()
        tokens, size = len(gate_up), gate_up.shape[1] // 2
        product = gate_up.new_empty((tokens, size))
        triton_fused.silu_gate[(tokens, -(-size // _GATE_TILE))](gate_up, product, size, _GATE_TILE, **_OPTIONS)
        return product

    def write(self, layer: int, qkv: Tensor, rotation: Rotation, head_norm: Norm | None) -> Tensor:
        assert qkv.is_contiguous()
        queries = qkv.new_empty((len(qkv), self._heads, self._head_dim))
        gains, eps = (qkv, 0.0) if head_norm is None else (head_norm.weight, head_norm.eps)
        triton_fused.rope_write[(len(qkv), self._kv_heads)](
            qkv, queries, rotation.cos, rotation.sin, gains, *self._paged, layer, eps,
            PADDED_ROWS=padded(self._group + 2, 1), PADDED_HALF=padded(self._head_dim // 2, 1),
            NORM=head_norm is not None, num_warps=2, **self._shape, **self._blocks, **_OPTIONS,
        )  # fmt: skip
        return queries

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        assert queries.is_contiguous()
        attended = torch.empty_like(queries)
        for launch, tiles in self._launches:
            self._launch(launch, tiles, layer, queries, attended)
        return attended

    def _launch(self, launch: Launch, tiles: Tensor, layer: int, queries: Tensor, attended: Tensor) -> None:
        tiling, programs, padded_dim = launch.tiling, len(launch.tiles) * self._kv_heads, padded(self._head_dim)
        constants = self._shape | {
            "PADDED_DIM": padded_dim,
            "TILE_ROWS": tiling.rows,
            "TILE_KEYS": tiling.keys,
            "PART_ROWS": launch.part_rows,
            "SPLIT_KEYS": tiling.split_keys,
        }
        parts = part_scores = attended  # unread without splits
        if tiling.split_keys:
            part_scores = queries.new_empty(programs * launch.part_rows * launch.splits, dtype=torch.float32)
            parts = part_scores.new_empty((len(part_scores), padded_dim))
        triton_attention.attend[(programs, launch.splits)](
            queries, attended, parts, part_scores, *self._paged, tiles, layer, launch.splits,
            num_warps=tiling.warps, num_stages=tiling.stages, **constants, **self._blocks, **_OPTIONS,
        )  # fmt: skip
        if tiling.split_keys:
            triton_attention.merge_parts[(programs, launch.part_rows)](
                attended, parts, part_scores, self._positions, tiles, launch.splits,
                MAX_SPLITS=MAX_SPLITS, num_warps=2, **constants, **_OPTIONS,
            )  # fmt: skip
