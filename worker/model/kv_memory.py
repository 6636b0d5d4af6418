"""The tensors behind the cache's two tiers, and the copies between them."""

import math
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from xxhash import xxh3_128_hexdigest

from ..protocol.feed import Tier
from .transformer import Transformer


def block_bytes(model: Transformer, block_size: int) -> int:
    return math.prod(_block_shape(model, block_size)) * model.dtype.itemsize


def kv_identity(model: Transformer, block_size: int) -> str:
    """A digest of the weights, the model's shape and RoPE, and the layout of a block."""
    layout = model.dtype, _block_shape(model, block_size), sys.byteorder
    return xxh3_128_hexdigest(repr((model.weights_digest, model.config.arithmetic(), layout)).encode())


def _block_shape(model: Transformer, block_size: int) -> tuple[int, ...]:
    return (model.config.layers, 2, block_size, model.config.kv_heads, model.config.head_dim)


class KVMemory:
    """The KV tensors of the device tier and the host tier, and the offloads and restores between them.

    Both start uninitialised, so on a CPU a block costs memory only once it is used. Copies run on a stream of their
    own, and wait for the step in flight only if it uses one of their blocks.
    """

    def __init__(self, model: Transformer, block_size: int, device_blocks: int, host_blocks: int = 0) -> None:
        shape = _block_shape(model, block_size)
        self.block_size = block_size
        self.device = torch.empty((device_blocks, *shape), dtype=model.dtype, device=model.device)
        self.host = torch.empty((host_blocks, *shape), dtype=model.dtype)
        if model.device.type == "cuda" and host_blocks:
            _lock_pages(self.host, owner=self)
        self._streams: Any = torch.get_device_module(model.device)
        self._copy_stream = self._streams.Stream()
        self._step_before_last = self._streams.Event()
        self._last_step = self._streams.Event()
        self._last_blocks = np.empty(0, dtype=np.int32)

    def move(self, offloads: list[tuple[int, int]], restores: list[tuple[int, int]]) -> None:
        """Queues the copies. Whatever is launched afterwards waits for them."""
        if not offloads and not restores:
            return
        blocks = [block for block, _ in offloads] + [block for _, block in restores]
        in_use = np.isin(blocks, self._last_blocks).any()
        (self._last_step if in_use else self._step_before_last).wait(self._copy_stream)
        with self._streams.stream(self._copy_stream):
            _copy_blocks(self.device, self.host, offloads)
            _copy_blocks(self.host, self.device, restores)
        self._streams.current_stream().wait_stream(self._copy_stream)

    def read(self, places: Sequence[tuple[Tier, int]]) -> list[bytes]:
        self._streams.synchronize()
        blocks = ((self.host if tier is Tier.HOST else self.device)[slot].cpu() for tier, slot in places)
        return [block.view(torch.uint8).numpy().tobytes() for block in blocks]

    def write_host(self, slots: Sequence[int], blocks: Sequence[bytes]) -> None:
        self._streams.synchronize()
        for slot, block in zip(slots, blocks, strict=True):
            self.host[slot].view(torch.uint8).numpy().reshape(-1)[:] = np.frombuffer(block, np.uint8)

    def note_step(self, blocks: NDArray[np.int32]) -> None:
        """Follows the launch of each step, with the blocks that it reads or writes."""
        if len(self.host):
            self._step_before_last = self._last_step
            self._last_step = self._streams.Event()
            self._last_step.record()
            self._last_blocks = blocks


def _lock_pages(tensor: Tensor, owner: KVMemory) -> None:
    """In place, because torch's allocator of page-locked memory rounds a size up to a power of two."""
    runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
    if code := int(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)):
        raise RuntimeError(f"the host tier cannot be page-locked (CUDA error {code})")
    weakref.finalize(owner, lambda: runtime.cudaHostUnregister(tensor.data_ptr())).atexit = False


def _copy_blocks(source: Tensor, target: Tensor, moves: list[tuple[int, int]]) -> None:
    # Straight from tier to tier, with no staging buffer. On CUDA the copies are only queued: the stream orders them
    # before the steps, and the host waits for the device before it touches its own tier.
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
