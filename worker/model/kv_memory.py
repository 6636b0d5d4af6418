"""The tensors behind the cache's two tiers, and the copies between them."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from .transformer import Transformer


def block_bytes(model: Transformer, block_size: int) -> int:
    return math.prod(_block_shape(model, block_size)) * model.dtype.itemsize


def _block_shape(model: Transformer, block_size: int) -> tuple[int, ...]:
    return (model.config.layers, 2, block_size, model.config.kv_heads, model.config.head_dim)


class KVMemory:
    """Both tiers start uninitialised, so on a CPU a block costs memory only once it is used."""

    def __init__(self, model: Transformer, block_size: int, device_blocks: int, host_blocks: int = 0) -> None:
        shape = _block_shape(model, block_size)
        page_locked = model.device.type == "cuda" and host_blocks > 0
        self.block_size = block_size
        self.device = torch.empty((device_blocks, *shape), dtype=model.dtype, device=model.device)
        self.host = torch.empty((host_blocks, *shape), dtype=model.dtype, pin_memory=page_locked)

    def offload(self, moves: list[tuple[int, int]]) -> None:
        _copy_blocks(self.device, self.host, moves)

    def restore(self, moves: list[tuple[int, int]]) -> None:
        _copy_blocks(self.host, self.device, moves)


def _copy_blocks(source: Tensor, target: Tensor, moves: list[tuple[int, int]]) -> None:
    # Straight from tier to tier, with no staging buffer. On CUDA the copies are only queued: the host never reads its
    # own tier, and the stream orders them before whatever does.
    for source_block, target_block, count in _runs(moves):
        target.narrow(0, target_block, count).copy_(source.narrow(0, source_block, count), non_blocking=True)


def _runs(moves: list[tuple[int, int]]) -> Iterator[tuple[int, int, int]]:
    """(source, target) moves as (source, target, count) runs of neighbours. The last move to a target wins."""
    sources = {target: source for source, target in moves}
    for target, source in sources.items():
        if sources.get(target - 1) != source - 1:
            count = 1
            while sources.get(target + count) == source + count:
                count += 1
            yield source, target, count
