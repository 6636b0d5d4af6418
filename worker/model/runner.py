"""Loads a model with its KV memory, and runs the scheduler's plans on them."""

from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..engine.plan import Chunk, Plan, Sampling
from ..kernels.paged import Backend, Paging, Span, upload
from ..kernels.torch_attention import TorchAttention
from ..protocol.errors import SetupError
from .checkpoint import Checkpoint
from .config import read_config
from .devices import choose_device, choose_dtype, host_memory_bytes
from .kv_memory import KVMemory, block_bytes
from .sampler import sample
from .sizing import Room, check_sizes, cpu_room, fit_blocks, gpu_room
from .transformer import Transformer

# Sampling holds several arrays the size of the vocabulary for each row, so rows go through it this many at a time.
_SAMPLE_ROWS = 128


class ModelRunner:
    """The `Runner` in torch. Any thread may call `run`, one at a time."""

    def __init__(self, model: Transformer, memory: KVMemory, backend: Backend, threads: int | None = None) -> None:
        self._model = model
        self._memory = memory
        self._backend = backend
        self._threads = threads
        self.device_blocks = len(memory.device)
        self.host_blocks = len(memory.host)
        self.max_context_tokens = model.config.max_context_tokens
        self.vocab_size = model.config.vocab_size
        self.eos_token_ids = model.config.eos_token_ids
        self.device_name = str(model.device)
        self.dtype_name = str(model.dtype).removeprefix("torch.")

    def run(self, plan: Plan) -> list[int]:
        _set_up_thread(self._model.device, self._threads)
        with torch.inference_mode():
            self._memory.offload(plan.offloads)
            self._memory.restore(plan.restores)
            if not plan.chunks:
                return []
            spans = [Span(chunk.start, len(chunk.tokens), chunk.block_ids) for chunk in plan.chunks]
            paging = Paging(spans, self._memory.block_size)
            return self._sample(plan.chunks, paging, self._forward(plan.chunks, paging))

    def _forward(self, chunks: list[Chunk], paging: Paging) -> Tensor:
        model = self._model
        tokens = np.fromiter(chain.from_iterable(chunk.tokens for chunk in chunks), dtype=np.int64)
        attention = self._backend(self._memory.device, paging, model.config.heads)
        return model.forward(upload(tokens, model.device), upload(paging.positions, model.device), attention)

    def _sample(self, chunks: list[Chunk], paging: Paging, hidden: Tensor) -> list[int]:
        sampled = {span: chunk.sampling for span, chunk in enumerate(chunks) if chunk.sampling is not None}
        if not sampled:
            return []
        spans, samplings = list(sampled), list(sampled.values())
        last_tokens = upload((paging.first_tokens + paging.query_tokens - 1)[spans], hidden.device)
        positions = paging.context_tokens[spans].tolist()
        tokens = []
        for first in range(0, len(spans), _SAMPLE_ROWS):
            rows = slice(first, first + _SAMPLE_ROWS)
            tokens.append(sample(self._model.logits(hidden[last_tokens[rows]]), samplings[rows], positions[rows]))
        return torch.cat(tokens).tolist()


def load_runner(
    folder: Path,
    *,
    device: str = "auto",
    dtype: str = "auto",
    block_size: int = 16,
    cache_tokens: int | None = None,
    host_cache_tokens: int = 0,
    step_tokens: int = 2048,
    threads: int | None = None,
) -> ModelRunner:
    """Load the checkpoint in a local folder. Cache sizes round down to whole blocks."""
    check_sizes(block_size, cache_tokens, host_cache_tokens, step_tokens)
    if threads is not None and threads < 1:
        raise SetupError(f"the thread count must be at least 1, not {threads}")
    torch_device = choose_device(device)
    config = read_config(folder)
    torch_dtype = choose_dtype(dtype, torch_device, config.checkpoint_dtype)
    backend = choose_backend(torch_device)
    _set_up_thread(torch_device, threads)
    try:
        model = Transformer(config, Checkpoint(folder, torch_device, torch_dtype))
        memory = _allocate(model, backend, block_size, cache_tokens, host_cache_tokens, step_tokens)
    except torch.OutOfMemoryError as error:
        raise SetupError(f"the model and a step of {step_tokens} tokens do not fit on {torch_device}") from error
    return ModelRunner(model, memory, backend, threads)


def _set_up_thread(device: torch.device, threads: int | None) -> None:
    """torch keeps both settings per thread, and Triton launches on the current device."""
    if threads is not None and torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)


def choose_backend(device: torch.device) -> Backend:
    if device.type != "cuda":
        return TorchAttention
    try:
        from ..kernels.triton_attention import TritonAttention  # not at the top: triton exists only for Linux
    except ImportError as error:
        raise SetupError(f"a GPU needs triton, which cannot be imported ({error}); or use --device cpu") from error
    return TritonAttention


def _allocate(
    model: Transformer,
    backend: Backend,
    block_size: int,
    cache_tokens: int | None,
    host_cache_tokens: int,
    step_tokens: int,
) -> KVMemory:
    size = block_bytes(model, block_size)
    host_bytes = host_memory_bytes()
    if model.device.type == "cuda":
        room = measure_gpu_room(model, backend, block_size, step_tokens)
        device_blocks = fit_blocks("--cache-tokens", cache_tokens, room, block_size, size)
    else:
        room = cpu_room(host_bytes - model.weight_bytes, size // block_size)
        device_blocks = fit_blocks("--cache-tokens", cache_tokens, room, block_size, size)
        host_bytes -= model.weight_bytes + device_blocks * size
    host_blocks = fit_blocks("--host-cache-tokens", host_cache_tokens, Room("memory", host_bytes), block_size, size)
    try:
        return KVMemory(model, block_size, device_blocks, host_blocks)
    except RuntimeError as error:  # torch's host allocators raise nothing narrower
        raise SetupError(f"cannot allocate the cache; make it smaller: {str(error).splitlines()[0]}") from error


def measure_gpu_room(model: Transformer, backend: Backend, block_size: int, step_tokens: int) -> Room:
    """Run the hungriest step on a scratch cache, which also compiles the kernels, and see what memory is left."""
    hungriest = Sampling(top_p=0.5)
    decodes = min(_SAMPLE_ROWS, step_tokens) - 1
    block_ids = list(range(-(-step_tokens // block_size)))
    chunks = [Chunk([0] * (step_tokens - decodes), 0, block_ids, hungriest)]
    chunks += [Chunk([0], 0, block_ids[:1], hungriest)] * decodes
    trial = ModelRunner(model, KVMemory(model, block_size, len(block_ids)), backend)

    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(model.device)
    idle_bytes = torch.cuda.memory_reserved(model.device)
    trial.run(Plan(chunks))
    step_bytes = torch.cuda.max_memory_reserved(model.device) - idle_bytes

    del trial
    torch.cuda.empty_cache()
    free_bytes, total_bytes = torch.cuda.mem_get_info(model.device)
    return gpu_room(free_bytes, total_bytes, step_bytes)
