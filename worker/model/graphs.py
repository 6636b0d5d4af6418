"""Decode steps as CUDA graphs, one for each bucket of batch sizes.

A graph reads its step from one static buffer. A batch is padded to its bucket with rows that touch no KV.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ..engine.plan import Chunk
from ..kernels.paged import BATCH_COLUMNS, Backend, Batch, Paging, staged
from .kv_memory import KVMemory
from .transformer import Transformer

BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256)

Replay = Callable[[], Tensor]
Capture = Callable[[Replay], Replay]
"""Records what a call does on the device, and returns the call that does it again on the same memory."""


class CudaCapture:
    """All its graphs share their scratch memory, so an output lasts only until the next replay of any."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def __call__(self, run: Replay) -> Replay:
        compute = torch.cuda.current_stream()
        self._stream.wait_stream(compute)
        graph = torch.cuda.CUDAGraph()
        # The outer context restores the stream even if the capture fails.
        with torch.cuda.stream(self._stream):
            run()  # compiling a kernel and setting up cuBLAS cannot be captured
            with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
                output = run()
        compute.wait_stream(self._stream)

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


class DecodeGraphs:
    """Captures the model's forward pass once for each bucket, and replays it for steps that only decode."""

    def __init__(
        self, model: Transformer, memory: KVMemory, backend: Backend, capture: Capture, buckets: Sequence[int] = BUCKETS
    ) -> None:
        self.buckets = buckets
        table_blocks = min(len(memory.device), -(-model.config.max_context_tokens // memory.block_size))
        size = BATCH_COLUMNS * (buckets[-1] + 3) + buckets[-1] * table_blocks
        self._buffer = torch.zeros(size, dtype=torch.int32, device=model.device)
        self._batches = {rows: Batch.of(self._buffer, rows) for rows in buckets}
        self._runs: dict[int, Replay] = {}  # they own tensors that the graphs read
        self._replays: dict[int, Replay] = {}
        for rows in reversed(buckets):  # the largest first, so that the others fit in its scratch memory
            paging = Paging([Chunk([0], 0, [0], None)] * rows, memory.block_size)
            batch = self.load(paging)
            batch.positions.fill_(-1)
            kernels = backend(memory.device, paging, batch, model.config.heads)
            self._runs[rows] = partial(model.forward, batch, kernels)
            self._replays[rows] = capture(self._runs[rows])

    def takes(self, paging: Paging) -> bool:
        return len(paging.tokens) == len(paging.starts) <= self.buckets[-1]

    def load(self, paging: Paging) -> Batch:
        """Queues the copy into the static buffer, behind any step that still reads it."""
        rows = self.buckets[bisect_left(self.buckets, len(paging.tokens))]
        packed = staged(paging.pack(rows), self._buffer.device)
        self._buffer[: len(packed)].copy_(packed, non_blocking=True)
        return self._batches[rows]

    def replay(self, batch: Batch) -> Tensor:
        """The final state of each row of the batch last loaded, padding included."""
        return self._replays[len(batch.tokens)]()
