"""Builds an engine from a model's name, for the `worker` command and for `warmroute.Engine`.

`engine` declares the `Runner` protocol and `model` implements it in torch. This module is where the two meet.
"""

from pathlib import Path
from typing import Self

from .cache.eviction import DEFAULT_EVICTION, EVICTION_RULES
from .cache.pool import BlockPool
from .engine import engine
from .engine.scheduler import Limits
from .model.sizing import default_step_tokens
from .protocol.errors import SetupError
from .rendering.model_files import fetch_model

GPU_STEP_TIMEOUT_S, CPU_STEP_TIMEOUT_S = 60.0, 300.0


class Engine(engine.Engine):
    """A model with a prefix cache, inside a program. Every method may be called from any thread."""

    @classmethod
    def load(
        cls,
        model: str | Path,
        *,
        block_size: int = 16,
        cache_tokens: int | None = None,
        host_cache_tokens: int = 0,
        eviction: str = DEFAULT_EVICTION,
        pin_budget: float = 0.5,
        device: str = "auto",
        dtype: str = "auto",
        step_tokens: int | None = None,
        threads: int | None = None,
        gpu_path: str = "graphs",
        revision: str | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int = 256,
        step_timeout_s: float | None = None,
    ) -> Self:
        """Loads a hub name or a folder. The arguments are the flags of `warmroute worker`."""
        parts = load_engine_parts(
            model,
            revision=revision,
            block_size=block_size,
            cache_tokens=cache_tokens,
            host_cache_tokens=host_cache_tokens,
            eviction=eviction,
            pin_budget=pin_budget,
            device=device,
            dtype=dtype,
            step_tokens=step_tokens,
            threads=threads,
            gpu_path=gpu_path,
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            step_timeout_s=step_timeout_s,
        )
        return cls(parts.runner, parts.pool, parts.limits)


def load_engine_parts(
    model: str | Path,
    *,
    revision: str | None = None,
    block_size: int,
    cache_tokens: int | None,
    host_cache_tokens: int,
    eviction: str,
    pin_budget: float,
    device: str,
    dtype: str,
    step_tokens: int | None,
    threads: int | None,
    gpu_path: str,
    max_model_len: int | None,
    max_num_seqs: int,
    step_timeout_s: float | None,
) -> engine.EngineParts:
    """Loads the weights and allocates the KV cache. No step loop runs yet."""
    if not 0 <= pin_budget <= 1:
        raise SetupError(f"--pin-budget is a share of the cache, from 0 to 1, not {pin_budget}")
    if eviction not in EVICTION_RULES:
        raise SetupError(f"--eviction is {' or '.join(EVICTION_RULES)}, not {eviction!r}")
    if max_num_seqs < 1:
        raise SetupError(f"--max-num-seqs must be at least 1, not {max_num_seqs}")

    # torch is an optional dependency, and `from warmroute import *` must work without it.
    from .model.loading import load_runner

    runner = load_runner(
        fetch_model(str(model), weights=True, revision=revision),
        device=device,
        dtype=dtype,
        block_size=block_size,
        cache_tokens=cache_tokens,
        host_cache_tokens=host_cache_tokens,
        step_tokens=step_tokens,
        threads=threads,
        gpu_path=gpu_path,
        context_tokens=max_model_len,
    )
    step_tokens = step_tokens or default_step_tokens(runner.compute.path)
    pool = BlockPool(block_size, runner.device_blocks, runner.host_blocks, eviction)
    timeout_s = step_timeout_s or (CPU_STEP_TIMEOUT_S if runner.compute.device == "cpu" else GPU_STEP_TIMEOUT_S)
    limits = Limits(
        runner.max_context_tokens, step_tokens, max_num_seqs, pin_budget=pin_budget, step_timeout_s=timeout_s
    )
    return engine.EngineParts(runner, pool, limits)
