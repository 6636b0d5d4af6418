"""Small steps as CUDA graphs: one for each bucket of decodes, and for each bucket of mixed prefill and decode.

A cache hit makes a step of the second kind, which takes Python longer to launch than the card to run. A graph reads its
step from static buffers. A step is padded to its bucket with rows that touch no KV.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import torch
from msgspec import Struct
from torch import Tensor

from ..engine.plan import Chunk
from ..kernels.paged import BATCH_COLUMNS, Batch, CapturableBackend, Paging, staged
from .kv_memory import KVMemory
from .transformer import Transformer

MOST_PREFILLS = 8  # in one graph

Replay = Callable[[], Tensor]
Capture = Callable[[Replay], Replay]
"""Records what a call does on the device, and returns the call that does it again on the same memory."""


class Buckets(Struct, frozen=True):
    """The sizes that get a graph, in tokens and in rising order."""

    decode: Sequence[int] = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256)
    mixed: Sequence[int] = (16, 32, 64, 96, 128, 192, 256, 320, 384, 448, 512)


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


class Graph:
    """The model's forward pass over `tokens` rows of the static buffer."""

    def __init__(self, buffer: Tensor, tokens: int) -> None:
        self.batch = Batch.of(buffer, tokens)
        self._buffer = buffer

    def capture(
        self, model: Transformer, memory: KVMemory, backend: CapturableBackend, capture: Capture, prefills: int
    ) -> None:
        paging = Paging([Chunk([0], 0, [0], None)] * len(self.batch.tokens), memory.block_size)
        self._load_batch(paging)
        self.batch.positions.fill_(-1)
        kernels = backend(memory.device, paging, self.batch, model.config.heads)
        self._load_plan = kernels.fix(prefills)
        self._load_plan(Paging([], memory.block_size))
        self._run = partial(model.forward, self.batch, kernels)  # it owns tensors that the graph reads
        self.replay = capture(self._run)  # gives the final state of each row, padding included

    def load(self, paging: Paging) -> Batch:
        """Queues the copies into the static buffers, behind any step that still reads them."""
        self._load_batch(paging)
        self._load_plan(paging)
        return self.batch

    def _load_batch(self, paging: Paging) -> None:
        packed = staged(paging.pack(len(self.batch.tokens)), self._buffer.device)
        self._buffer[: len(packed)].copy_(packed, non_blocking=True)


class StepGraphs:
    """Captures a graph for each bucket, and finds the one that fits a step."""

    def __init__(
        self, model: Transformer, memory: KVMemory, backend: CapturableBackend, capture: Capture, buckets: Buckets
    ) -> None:
        self.buckets = buckets
        kinds = [(tokens, False) for tokens in buckets.decode] + [(tokens, True) for tokens in buckets.mixed]
        kinds.sort(reverse=True)  # the largest first, so that the others fit in its scratch memory
        most_tokens = kinds[0][0]
        table_blocks = min(len(memory.device), -(-model.config.max_context_tokens // memory.block_size))
        size = BATCH_COLUMNS * (most_tokens + 3) + most_tokens * table_blocks
        buffer = torch.zeros(size, dtype=torch.int32, device=model.device)
        self._graphs = {(tokens, is_mixed): Graph(buffer, tokens) for tokens, is_mixed in kinds}
        for (_, is_mixed), graph in self._graphs.items():
            graph.capture(model, memory, backend, capture, MOST_PREFILLS if is_mixed else 0)

    def find(self, paging: Paging) -> Graph | None:
        prefills = int((paging.query_tokens > 1).sum())
        sizes = self.buckets.mixed if prefills else self.buckets.decode
        index = bisect_left(sizes, len(paging.tokens))
        return self._graphs[sizes[index], prefills > 0] if index < len(sizes) and prefills <= MOST_PREFILLS else None
