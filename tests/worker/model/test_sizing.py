import pytest
import torch

from tests.support.tiny_models import write_tiny_model
from worker.kernels.torch_kernels import TorchKernels
from worker.model import devices
from worker.model.checkpoint import Checkpoint
from worker.model.config import read_config
from worker.model.loading import load_runner, measure_gpu_room
from worker.model.sizing import fit_blocks, gpu_room
from worker.model.transformer import Transformer
from worker.protocol.errors import SetupError

MIB, GIB = 2**20, 2**30


def test_the_cpu_cache_fits_a_containers_memory_limit(tmp_path, monkeypatch):
    folder = write_tiny_model("qwen2", tmp_path / "model")  # 0.35 MiB of weights, and 256 bytes of KV a token
    unlimited, limited = tmp_path / "unlimited", tmp_path / "limited"
    unlimited.write_text("max\n")
    limited.write_text(f"{4 * MIB}\n")
    monkeypatch.setattr(devices, "_CONTAINER_LIMITS", (tmp_path / "absent", unlimited, limited))

    assert 3600 < load_runner(folder, device="cpu").device_blocks * 16 < 3800
    assert load_runner(folder, device="cpu", cache_tokens=8000, host_cache_tokens=4000).host_blocks == 250
    with pytest.raises(SetupError, match="--host-cache-tokens 8000 needs"):
        load_runner(folder, device="cpu", cache_tokens=8000, host_cache_tokens=8000)


def test_a_gpu_cache_keeps_less_headroom_if_its_size_is_given():
    room = gpu_room(free_bytes=62 * GIB, total_bytes=80 * GIB, step_bytes=2 * GIB)
    assert fit_blocks("--cache-tokens", None, room, 16, 2 * MIB) == 56 * 512
    assert fit_blocks("--cache-tokens", 483328, room, 16, 2 * MIB) == 59 * 512
    with pytest.raises(SetupError, match="GPU memory has room for at most 483328 tokens"):
        fit_blocks("--cache-tokens", 483344, room, 16, 2 * MIB)


def test_a_model_that_fills_the_gpu_is_refused():
    with pytest.raises(SetupError, match="too little GPU memory"):
        fit_blocks("--cache-tokens", None, gpu_room(3 * GIB, 80 * GIB, GIB), 16, 2 * MIB)


@pytest.mark.parametrize("step_tokens", [1, 50, 300])
def test_gpu_room_is_what_a_full_step_leaves(tmp_path, monkeypatch, step_tokens):
    folder = write_tiny_model("qwen2", tmp_path)
    model = Transformer(read_config(folder), Checkpoint(folder, torch.device("cpu"), torch.float32))
    stepped = []

    def backend(cache, paging, batch, heads):
        stepped.append(len(paging.positions))
        return TorchKernels(cache, paging, batch, heads)

    # A card on which each token of a step takes 1 MiB.
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda device: stepped.clear())
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 16 * GIB)
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda device: 16 * GIB + max(stepped) * MIB)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (60 * GIB, 80 * GIB))
    assert measure_gpu_room(model, backend, 16, step_tokens).limit_bytes == 59 * GIB - step_tokens * MIB
