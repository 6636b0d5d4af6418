"""Turns the device and dtype options into torch's, and says how much memory the host has."""

import os
import re
from contextlib import suppress
from pathlib import Path

import torch

from ..protocol.errors import SetupError

_DTYPES = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def gpu_count() -> int:
    """The CUDA devices that this process may use. Allocates nothing on them."""
    return torch.cuda.device_count()


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if gpu_count() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::([0-9]+))?", name)
    if match is None:
        raise SetupError(f"unknown device {name!r}; use auto, cpu, cuda or cuda:N")
    index = int(match[1] or 0)
    if index >= gpu_count():
        raise SetupError(f"the device {name!r} is not available: torch {torch.__version__} sees {gpu_count()} GPUs")
    return torch.device("cuda", index)


def choose_dtype(name: str, device: torch.device, checkpoint_dtype: str | None) -> torch.dtype:
    lacks_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    if name == "auto":
        if device.type == "cpu":
            return torch.float32
        return torch.float16 if checkpoint_dtype == "float16" or lacks_bfloat16 else torch.bfloat16
    if name not in _DTYPES:
        raise SetupError(f"unknown dtype {name!r}; use auto, float32, float16 or bfloat16")
    if _DTYPES[name] == torch.bfloat16 and lacks_bfloat16:
        raise SetupError(f"the device {device} has no bfloat16; use float16")
    return _DTYPES[name]


def host_memory_bytes() -> int:
    """The machine's memory, or the container's limit if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # no such controller, or "max"
            limits.append(int(path.read_text()))
    return min(limits)


def set_up_thread(device: torch.device, threads: int | None) -> None:
    """torch keeps both settings per thread, and Triton launches on the current device."""
    if threads is not None and torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
