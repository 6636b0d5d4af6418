"""Reads tensors by name from a folder of safetensors files, sharded or not."""

import os
from pathlib import Path

import torch
from msgspec import Struct
from safetensors import SafetensorError, safe_open
from torch import Tensor
from xxhash import xxh3_64_intdigest

from ..protocol.errors import SetupError
from .config import read_json

_PLAIN_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class _ShardIndex(Struct):
    weight_map: dict[str, str]


class Checkpoint:
    """A model's weights on disk. `load` checks a tensor's shape, and copies it to the device in the wanted dtype."""

    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.loaded_bytes = 0
        self.digest = 0
        self._folder = folder
        self._shards: dict[str, safe_open] = {}
        for path in _shard_paths(folder):
            try:
                shard = safe_open(path, framework="pt")
                _read_ahead(path)
            except (SafetensorError, OSError) as error:
                raise SetupError(f"cannot read the weights in {path}: {error}") from error
            self._shards.update(dict.fromkeys(shard.keys(), shard))  # type: ignore[no-untyped-call]

    def restart_on(self, device: torch.device) -> None:
        """For a second pass over the same open files."""
        self.device = device
        self.loaded_bytes = 0
        self.digest = 0

    def load(self, name: str, *shape: int) -> Tensor:
        if name not in self._shards:
            raise SetupError(f"the weight {name} is missing from {self._folder}")
        stored: Tensor = self._shards[name].get_tensor(name)  # type: ignore[no-untyped-call]
        if stored.dtype not in _PLAIN_DTYPES:
            raise SetupError(f"the weight {name} is quantized ({stored.dtype}), which is not supported")
        if stored.shape != shape:
            raise SetupError(f"the weight {name} has shape {tuple(stored.shape)}, but config.json implies {shape}")
        # Always a copy: the stored tensor maps the file, which may be replaced while the worker runs.
        tensor = stored.to(self.device, self.dtype, copy=True)
        self.loaded_bytes += tensor.nbytes
        self.digest = xxh3_64_intdigest(stored.view(torch.uint8).numpy().data, self.digest)
        return tensor


def _read_ahead(path: Path) -> None:
    """Tensors are read from a mapping, one page fault after another, which is slow on a network disk."""
    if hasattr(os, "posix_fadvise"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)


def _shard_paths(folder: Path) -> list[Path]:
    whole = folder / "model.safetensors"
    index = folder / "model.safetensors.index.json"
    if whole.is_file():
        return [whole]
    if index.is_file():
        paths = [folder / name for name in sorted(set(read_json(index, _ShardIndex).weight_map.values()))]
        for path in paths:
            if not path.is_file():
                raise SetupError(f"the shard {path.name} is missing from {folder}")
        return paths
    if any(folder.glob("*.bin")):
        raise SetupError(f"{folder} has only .bin weights, which are never loaded; convert them to safetensors")
    raise SetupError(f"{folder} has neither {whole.name} nor {index.name}")
