"""Loads a model, gives it a cache, and settles on the fastest path that passes its self-check."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from msgspec import Struct, field

from ..engine.plan import Chunk, History, Plan, Sampling
from ..kernels.paged import Backend, CapturableBackend, Draw
from ..kernels.tiling import Card
from ..kernels.torch_kernels import TorchKernels
from ..protocol.errors import SetupError
from .checkpoint import Checkpoint
from .config import read_config
from .devices import choose_device, choose_dtype, host_memory_bytes, set_up_thread
from .graphs import Buckets, Capture, CudaCapture, StepGraphs
from .kv_memory import KVMemory, block_bytes
from .runner import SAMPLE_ROWS, ModelRunner
from .self_check import check_draw, check_graphs, check_kernels
from .sizing import Room, check_sizes, cpu_room, default_step_tokens, fit_blocks, gpu_room, host_room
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
    """Factories for the Triton kernels, the CUDA graphs and the fused sampler."""

    backend: Callable[[], CapturableBackend]
    capture: Callable[[], Capture] | None
    draw: Callable[[], Draw] | None = None
    buckets: Buckets = field(default_factory=Buckets)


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
    context_tokens: int | None = None,
) -> ModelRunner:
    """Load the checkpoint in a local folder."""
    check_sizes(block_size, cache_tokens, host_cache_tokens, step_tokens)
    if threads is not None and threads < 1:
        raise SetupError(f"the thread count must be at least 1, not {threads}")
    if gpu_path not in PATHS:
        raise SetupError(f"--gpu-path is one of {', '.join(PATHS)}, not {gpu_path!r}")
    torch_device = choose_device(device)
    config = read_config(folder, context_tokens)
    torch_dtype = choose_dtype(dtype, torch_device, config.checkpoint_dtype)
    fast = None
    if torch_device.type == "cuda" and gpu_path != "torch":
        capture = CudaCapture if gpu_path == "graphs" else None
        fast = FastPaths(partial(triton_backend, card_of(torch_device)), capture, triton_draw)
    elif torch_device.type == "cuda":
        # cuDNN's attention builds a plan for each new length of keys, which is at every step.
        torch.backends.cuda.enable_cudnn_sdp(False)
    set_up_thread(torch_device, threads)
    try:
        model = Transformer(config, Checkpoint(folder, torch_device, torch_dtype))
        return start_runner(model, Sizes(block_size, cache_tokens, host_cache_tokens, step_tokens), fast, threads)
    except torch.OutOfMemoryError as error:
        raise SetupError(f"the model and one step do not fit on {torch_device}; try a lower --step-tokens") from error


def card_of(device: torch.device) -> Card:
    properties = torch.cuda.get_device_properties(device)
    return Card(10 * properties.major + properties.minor, properties.multi_processor_count)


def triton_backend(card: Card) -> CapturableBackend:
    from ..kernels.triton_kernels import TritonKernels  # not at the top: triton exists only for Linux

    return partial(TritonKernels, card)


def triton_draw() -> Draw:
    from ..kernels.triton_kernels import fused_draw

    return fused_draw


@torch.inference_mode()
def start_runner(model: Transformer, sizes: Sizes, fast: FastPaths | None, threads: int | None = None) -> ModelRunner:
    if fast is None:
        memory = _allocate(model, TorchKernels, None, sizes, "torch")
        return ModelRunner(model, memory, TorchKernels, threads=threads)
    try:
        backend = fast.backend()
        check_kernels(model, backend, sizes.block_size)
    except Exception as error:
        # A worker that looked healthy at a fraction of its speed would do a fleet more harm.
        log.error("the Triton kernels failed the self-check", exc_info=True)
        raise SetupError(f"{_failure('the Triton kernels', error)}; --gpu-path torch needs none, and is slow") from None
    graphs = draw = None
    fallbacks: list[str] = []
    if fast.draw:
        with _or_go_without("the fused sampler", "torch", model.device, fallbacks):
            candidate = fast.draw()
            check_draw(model, candidate)
            draw = candidate
    memory = _allocate(model, backend, draw, sizes, "triton")
    if fast.capture:
        with _or_go_without("the CUDA graphs", "triton", model.device, fallbacks):
            captured = StepGraphs(model, memory, backend, fast.capture(), fast.buckets)
            check_graphs(model, memory, backend, captured)
            graphs = captured
    torch.get_device_module(model.device).synchronize()
    path = "graphs" if graphs else "triton"
    return ModelRunner(
        model, memory, backend, graphs=graphs, draw=draw, threads=threads, path=path, fallbacks=tuple(fallbacks)
    )


def _failure(name: str, error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{name} failed the self-check: {type(error).__name__}: {first_line[:300]}"


@contextmanager
def _or_go_without(name: str, safe_path: str, device: torch.device, fallbacks: list[str]) -> Iterator[None]:
    """`safe_path` is the fastest `--gpu-path` that never tries it."""
    try:
        yield
    except Exception as error:
        reason = _failure(name, error)
        log.error("%s. FALLING BACK to a slower way", reason, exc_info=True)
        fallbacks.append(reason)
        try:
            torch.get_device_module(device).synchronize()
        except RuntimeError:  # after an illegal memory access, the process can no longer use the device
            raise SetupError(f"{reason}; the GPU is unusable after it, so start with --gpu-path {safe_path}") from None


def _allocate(model: Transformer, backend: Backend, draw: Draw | None, sizes: Sizes, path: str) -> KVMemory:
    block_size = sizes.block_size
    size = block_bytes(model, block_size)
    host_bytes = host_memory_bytes()
    if model.device.type == "cuda":
        room = measure_gpu_room(model, backend, block_size, sizes.step_tokens or default_step_tokens(path), draw)
        device_blocks = fit_blocks("--cache-tokens", sizes.cache_tokens, room, block_size, size)
    else:
        room = cpu_room(host_bytes - model.weight_bytes, size // block_size)
        device_blocks = fit_blocks("--cache-tokens", sizes.cache_tokens, room, block_size, size)
        host_bytes -= model.weight_bytes + device_blocks * size
    host_blocks = fit_blocks("--host-cache-tokens", sizes.host_cache_tokens, host_room(host_bytes), block_size, size)
    try:
        return KVMemory(model, block_size, device_blocks, host_blocks)
    except RuntimeError as error:  # torch's host allocators raise nothing narrower
        raise SetupError(f"cannot allocate the cache; make it smaller: {str(error).splitlines()[0]}") from error


def measure_gpu_room(
    model: Transformer, backend: Backend, block_size: int, step_tokens: int, draw: Draw | None = None
) -> Room:
    """Profiles the step that needs the most memory on a scratch cache, and returns what is left for the real one."""
    costliest = Sampling(top_p=0.5, min_p=0.1, repetition_penalty=2, logit_bias=((0, 1.0),), logprobs=20)
    decodes = min(SAMPLE_ROWS, step_tokens) - 1
    new_tokens, history = step_tokens - decodes, History([0], 1)
    # torch's masks and gathers grow with the context, so its prefill ends the longest one. The blocks repeat.
    start = max(0, model.config.max_context_tokens - new_tokens) if backend is TorchKernels else 0
    blocks = -(-step_tokens // block_size)
    block_ids = [number % blocks for number in range(-(-(start + new_tokens) // block_size))]
    chunks = [Chunk([0] * new_tokens, start, block_ids, costliest, history=history)]
    chunks += [Chunk([0], 0, block_ids[:1], costliest, history=history)] * decodes
    trial = ModelRunner(model, KVMemory(model, block_size, blocks), backend, draw=draw)

    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(model.device)
    idle_bytes = torch.cuda.memory_reserved(model.device)
    trial.run(Plan(chunks))
    step_bytes = torch.cuda.max_memory_reserved(model.device) - idle_bytes

    del trial
    torch.cuda.empty_cache()
    free_bytes, total_bytes = torch.cuda.mem_get_info(model.device)
    return gpu_room(free_bytes, total_bytes, step_bytes)
