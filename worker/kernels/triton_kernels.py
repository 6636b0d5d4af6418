"""Launches the Triton kernels for one step. Imports triton."""

from collections.abc import Callable

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray
from torch import Tensor

from . import triton_attention, triton_draw, triton_fused
from .paged import Batch, Norm, Paging, Rotation, staged, upload
from .tiling import MAX_SPLITS, Card, Launch, Planner, Tilings, choose_tilings, padded

_GATE_TILE = 1024
_DRAW_TILE = 2048
_OPTIONS = {"enable_fp_fusion": True}  # Triton 3.9 warns when this is left to its default


class _Uploaded(Struct):
    """A launch, with its tables on the device."""

    launch: Launch
    splits: Tensor
    tiles: Tensor


class TritonKernels:
    """`CapturableKernels` on a GPU. It plans the step's attention launches once, for all layers."""

    def __init__(
        self, card: Card, cache: Tensor, paging: Paging, batch: Batch, heads: int, tilings: Tilings | None = None
    ) -> None:
        _, _, _, block_size, kv_heads, head_dim = cache.shape
        self._heads, self._kv_heads, self._group, self._head_dim = heads, kv_heads, heads // kv_heads, head_dim
        self._positions = batch.positions
        self._paged = (cache, batch.positions, batch.table_starts, batch.tables)
        self._shape = {"KV_HEADS": kv_heads, "GROUP": self._group, "HEAD_DIM": head_dim}
        self._blocks = {"BLOCK_SIZE": block_size, "BLOCK_STRIDE": cache.stride(0)}
        tilings = tilings or choose_tilings(card, self._group, head_dim, cache.element_size())
        self._planner = Planner(card, tilings, kv_heads, self._group)
        self._paging = paging
        self._launches = self._uploaded(self._planner.launches(paging))

    def fix(self, prefills: int) -> Callable[[Paging], None]:
        tokens, device = len(self._positions), self._positions.device
        self._launches = self._uploaded(self._planner.fixed_launches(self._paging, tokens, prefills))

        def load(paging: Paging) -> None:
            for fixed, new in zip(self._launches, self._planner.fixed_launches(paging, tokens, prefills), strict=True):
                fixed.splits.copy_(staged(new.splits, device), non_blocking=True)
                fixed.tiles.copy_(staged(new.tiles, device), non_blocking=True)

        return load

    def _uploaded(self, launches: list[Launch]) -> list[_Uploaded]:
        device = self._positions.device
        return [_Uploaded(each, upload(each.splits, device), upload(each.tiles, device)) for each in launches]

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
        for uploaded in self._launches:
            self._launch(uploaded, layer, queries, attended)
        return attended

    def _launch(self, uploaded: _Uploaded, layer: int, queries: Tensor, attended: Tensor) -> None:
        tiling, part_rows = uploaded.launch.tiling, uploaded.launch.part_rows
        programs, padded_dim = len(uploaded.splits) * self._kv_heads, padded(self._head_dim)
        constants = self._shape | {"PADDED_DIM": padded_dim, "TILE_ROWS": tiling.rows, "PART_ROWS": part_rows}
        parts = part_scores = attended  # unread without splits
        if tiling.split_keys:
            part_scores = queries.new_empty(programs * part_rows, dtype=torch.float32)
            parts = part_scores.new_empty((len(part_scores), padded_dim))
        triton_attention.attend[(programs,)](
            queries, attended, parts, part_scores, *self._paged, uploaded.splits, layer,
            TILE_KEYS=tiling.keys, IN_PARTS=tiling.split_keys > 0,
            num_warps=tiling.warps, num_stages=tiling.stages, **constants, **self._blocks, **_OPTIONS,
        )  # fmt: skip
        if tiling.split_keys:
            triton_attention.merge_parts[(len(uploaded.tiles) * self._kv_heads, part_rows)](
                attended, parts, part_scores, uploaded.tiles,
                MAX_SPLITS=MAX_SPLITS, num_warps=2, **constants, **_OPTIONS,
            )  # fmt: skip


def fused_draw(logits: Tensor, settings: NDArray[np.void], streams: NDArray[np.uint64]) -> Tensor:
    """A `Draw` in one launch."""
    rows, vocab_size = logits.shape
    integers = np.column_stack([streams.view(np.int64), settings["top_k"]])
    with np.errstate(divide="ignore"):
        reals = np.column_stack([settings["temperature"], -np.log(settings["min_p"]), settings["top_p"]])
    tokens = logits.new_empty(rows, dtype=torch.int64)
    triton_draw.draw[(rows,)](
        logits.contiguous(), upload(integers, logits.device), upload(reals.astype(np.float32), logits.device), tokens,
        vocab_size, min(_DRAW_TILE, padded(vocab_size)), num_warps=8, **_OPTIONS,
    )  # fmt: skip
    return tokens
