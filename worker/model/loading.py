"""Loads a model, gives it a cache, and settles on the fastest path that passes its self-check."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from msgspec import Struct

from ..engine.plan import Chunk, History, Plan, Sampling
from ..kernels.paged import Backend
from ..kernels.tiling import Card
from ..kernels.torch_kernels import TorchKernels
from ..protocol.errors import SetupError
from .checkpoint import Checkpoint
from .config import read_config
from .devices import choose_device, choose_dtype, host_memory_bytes, set_up_thread
from .graphs import BUCKETS, Capture, CudaCapture, DecodeGraphs
from .kv_memory import KVMemory, block_bytes
from .runner import SAMPLE_ROWS, ModelRunner
from .self_check import check_graphs, check_kernels
from .sizing import Room, check_sizes, cpu_room, default_step_tokens, fit_blocks, gpu_room
from .transformer import Transformer

log = logging.getLogger("warmroute.model")

PATHS = ("graphs", "triton", "torch")  # the fastest first


class Sizes(Struct, frozen=True):
    """The sizes that the flags ask for. Cache sizes round down to whole blocks, and None asks for the default."""

    block_size: int = 16
    cache_tokens: int | None = None
    host_cache_tokens: int = 0
    step_tokens: int | None = None


class FastPaths(Struct, frozen=True):
    """Factories for the Triton kernels and the CUDA graphs. If either raises, the worker takes a slower path."""

    backend: Callable[[], Backend]
    capture: Callable[[], Capture] | None
    buckets: Sequence[int] = BUCKETS


def load_runner(
    folder: Path,
    *,
    device: str = "auto",
    dtype: str = "auto",
    block_size: int = 16,
    cache_tokens: int | None = None,
    host_cache_tokens: int = 0,
    step_tokens: int | None = None,
    threads: int | None = None,
    gpu_path: str = "graphs",
) -> ModelRunner:
    """Load the checkpoint in a local folder."""
    check_sizes(block_size, cache_tokens, host_cache_tokens, step_tokens)
    if threads is not None and threads < 1:
        raise SetupError(f"the thread count must be at least 1, not {threads}")
    if gpu_path not in PATHS:
        raise SetupError(f"--gpu-path is one of {', '.join(PATHS)}, not {gpu_path!r}")
    torch_device = choose_device(device)
    config = read_config(folder)
    torch_dtype = choose_dtype(dtype, torch_device, config.checkpoint_dtype)
    fast = None
    if torch_device.type == "cuda" and gpu_path != "torch":
        fast = FastPaths(partial(gpu_backend, torch_device), CudaCapture if gpu_path == "graphs" else None)
    set_up_thread(torch_device, threads)
    try:
        model = Transformer(config, Checkpoint(folder, torch_device, torch_dtype))
        return start_runner(model, Sizes(block_size, cache_tokens, host_cache_tokens, step_tokens), fast, threads)
    except torch.OutOfMemoryError as error:
        raise SetupError(f"the model and one step do not fit on {torch_device}; try a lower --step-tokens") from error


def gpu_backend(device: torch.device) -> Backend:
    properties = torch.cuda.get_device_properties(device)
    return triton_backend(Card(10 * properties.major + properties.minor, properties.multi_processor_count))


def triton_backend(card: Card) -> Backend:
    from ..kernels.triton_kernels import TritonKernels  # not at the top: triton exists only for Linux

    return partial(TritonKernels, card)


@torch.inference_mode()
def start_runner(model: Transformer, sizes: Sizes, fast: FastPaths | None, threads: int | None = None) -> ModelRunner:
    backend: Backend = TorchKernels
    path = "torch"
    graphs = None
    fallbacks: list[str] = []
    if fast:
        with _or_fall_back("the Triton kernels", path, model.device, fallbacks):
            candidate = fast.backend()
            check_kernels(model, candidate, sizes.block_size)
            backend = candidate
            path = "triton"
    memory = _allocate(model, backend, sizes, sizes.step_tokens or default_step_tokens(path))
    if fast and fast.capture and path == "triton":
        with _or_fall_back("the CUDA graphs", path, model.device, fallbacks):
            captured = DecodeGraphs(model, memory, backend, fast.capture(), fast.buckets)
            check_graphs(model, memory, backend, captured)
            graphs = captured
            path = "graphs"
    torch.get_device_module(model.device).synchronize()
    return ModelRunner(model, memory, backend, graphs=graphs, threads=threads, path=path, fallbacks=tuple(fallbacks))


@contextmanager
def _or_fall_back(name: str, slower_path: str, device: torch.device, fallbacks: list[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        lines = str(error).strip().splitlines()
        reason = f"{name} failed the self-check: {type(error).__name__}: {lines[0][:300] if lines else ''}"
        log.error("%s. FALLING BACK to the slower %r path", reason, slower_path, exc_info=True)
        fallbacks.append(reason)
        try:
            torch.get_device_module(device).synchronize()
        except RuntimeError:  # after an illegal memory access, the process can no longer use the device
            raise SetupError(
                f"{reason}; the GPU is unusable after it, so start with --gpu-path {slower_path}"
            ) from None


def _allocate(model: Transformer, backend: Backend, sizes: Sizes, step_tokens: int) -> KVMemory:
    block_size = sizes.block_size
    size = block_bytes(model, block_size)
    host_bytes = host_memory_bytes()
    if model.device.type == "cuda":
        room = measure_gpu_room(model, backend, block_size, step_tokens)
        device_blocks = fit_blocks("--cache-tokens", sizes.cache_tokens, room, block_size, size)
    else:
        room = cpu_room(host_bytes - model.weight_bytes, size // block_size)
        device_blocks = fit_blocks("--cache-tokens", sizes.cache_tokens, room, block_size, size)
        host_bytes -= model.weight_bytes + device_blocks * size
    host_room = Room("memory", host_bytes)
    host_blocks = fit_blocks("--host-cache-tokens", sizes.host_cache_tokens, host_room, block_size, size)
    try:
        return KVMemory(model, block_size, device_blocks, host_blocks)
    except RuntimeError as error:  # torch's host allocators raise nothing narrower
        raise SetupError(f"cannot allocate the cache; make it smaller: {str(error).splitlines()[0]}") from error


def measure_gpu_room(model: Transformer, backend: Backend, block_size: int, step_tokens: int) -> Room:
    """Profiles the step that needs the most memory on a scratch cache, and returns what is left for the real one."""
    costliest = Sampling(top_p=0.5, min_p=0.1, repetition_penalty=2, logit_bias=((0, 1.0),), logprobs=20)
    decodes = min(SAMPLE_ROWS, step_tokens) - 1
    block_ids, history = list(range(-(-step_tokens // block_size))), History([0], 1)
    chunks = [Chunk([0] * (step_tokens - decodes), 0, block_ids, costliest, history=history)]
    chunks += [Chunk([0], 0, block_ids[:1], costliest, history=history)] * decodes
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
