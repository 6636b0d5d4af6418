"""What `load_runner` accepts, and that whatever it refuses is refused by name."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.tiny_models import write_tiny_model
from worker.model.config import read_config
from worker.model.devices import choose_device, choose_dtype
from worker.model.loading import load_runner
from worker.protocol.errors import SetupError


@pytest.fixture
def folder(tmp_path):
    return write_tiny_model("qwen2", tmp_path)


def edit_config(folder, changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def refusal(folder, **options):
    with pytest.raises(SetupError) as caught:
        load_runner(folder, **{"device": "cpu"} | options)
    assert "\n" not in str(caught.value)
    return str(caught.value).replace(str(folder), "FOLDER")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device": "tpu"}, "unknown device 'tpu'"),
        ({"device": "cuda:99"}, "'cuda:99' is not available"),
        ({"dtype": "int8"}, "unknown dtype 'int8'"),
        ({"block_size": 0}, "block size"),
        ({"step_tokens": 0}, "step"),
        ({"gpu_path": "fast"}, "--gpu-path"),
        ({"threads": 0}, "thread"),
        ({"cache_tokens": 15}, "--cache-tokens 15 is less than one block"),
        ({"host_cache_tokens": -1}, "--host-cache-tokens -1 is less than one block"),
        ({"cache_tokens": 10**13}, "--cache-tokens 10000000000000 needs"),
        ({"host_cache_tokens": 10**13}, "--host-cache-tokens 10000000000000 needs"),
    ],
)
def test_bad_options_are_named(folder, options, cause):
    assert cause in refusal(folder, **options)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["GPT2LMHeadModel"], "hidden_size": None}, "GPT2LMHeadModel"),
        ({"architectures": ["Qwen2ForSequenceClassification"]}, "Qwen2ForSequenceClassification"),
        ({"architectures": None, "model_type": "gemma"}, "gemma"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized with awq"),
        ({"rope_scaling": {"type": "longrope", "factor": 4.0}}, "'longrope'"),
        ({"rope_scaling": {"type": "yarn"}}, "missing required field `factor`"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "'dynamic'"),
        ({"rope_parameters": {"rope_type": "default"}, "rope_scaling": {"type": "linear"}}, "'linear'"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "low_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"use_sliding_window": True}, "sliding-window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding-window"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 3}, "cannot share 3"),
        ({"tie_word_embeddings": False}, "lm_head.weight is missing"),
        ({"intermediate_size": 100}, "gate_proj.weight has shape (96, 64)"),
    ],
)
def test_unsupported_configs_are_named(folder, changes, cause):
    edit_config(folder, changes)
    assert cause in refusal(folder)


def test_a_sliding_window_that_no_layer_uses_is_accepted(folder):
    edit_config(folder, {"use_sliding_window": True, "max_window_layers": 2})
    assert load_runner(folder, device="cpu").max_context_tokens == 8192


def test_end_of_sequence_ids_come_from_both_files(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [0, 7]}')
    assert load_runner(folder, device="cpu").eos_token_ids == {0, 2, 7}


def test_a_missing_or_broken_config_is_named(folder):
    (folder / "config.json").write_text("{")
    assert "FOLDER/config.json is not valid" in refusal(folder)
    (folder / "config.json").unlink()
    assert "cannot read FOLDER/config.json" in refusal(folder)


def test_truncated_pickled_and_absent_weights_are_named(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    assert "cannot read the weights in FOLDER/model.safetensors" in refusal(folder)
    path = path.rename(folder / "pytorch_model.bin")
    assert "only .bin weights" in refusal(folder)
    path.unlink()
    assert "neither model.safetensors" in refusal(folder)


def test_a_pickle_is_not_loaded_under_any_name(folder):
    weights, marker = folder / "model.safetensors", folder / "unpickled"

    class Payload:
        def __reduce__(self):
            return marker.touch, ()

    torch.save(Payload(), weights)
    assert "cannot read the weights" in refusal(folder)
    weights.rename(folder / "weights.pt")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"model.norm.weight": "weights.pt"}}')
    assert "cannot read the weights" in refusal(folder) and not marker.exists()


def test_a_missing_shard_is_named(tmp_path):
    (write_tiny_model("llama3", tmp_path) / "model-00002-of-00003.safetensors").unlink()
    assert "model-00002-of-00003.safetensors is missing" in refusal(tmp_path)


def test_quantized_weights_are_refused_even_if_the_config_is_silent(folder):
    weights = {key: tensor.to(torch.int8) for key, tensor in load_file(folder / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors")
    assert "quantized (torch.int8)" in refusal(folder)


@pytest.mark.parametrize(("gpus", "device"), [(0, "cpu"), (2, "cuda:0")])
def test_the_automatic_device_is_a_gpu_if_there_is_one(monkeypatch, gpus, device):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert choose_device("auto") == torch.device(device)


@pytest.mark.parametrize(
    ("capability", "checkpoint", "dtype"),
    [
        ((9, 0), "bfloat16", torch.bfloat16),
        ((9, 0), "float16", torch.float16),
        ((9, 0), "float32", torch.bfloat16),
        ((7, 5), "bfloat16", torch.float16),
    ],
)
def test_the_automatic_dtype_on_a_gpu_is_a_half_type_that_it_has(monkeypatch, capability, checkpoint, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert choose_dtype("auto", torch.device("cuda"), checkpoint) == dtype


def test_the_cpu_runs_without_triton(folder):
    program = """
import pathlib, sys
sys.modules["triton"] = None
from worker.engine.plan import Chunk, Plan, Sampling
from worker.model.loading import load_runner
load_runner(pathlib.Path(sys.argv[1]), device="cpu").run(Plan([Chunk([1, 2, 3], 0, [0], Sampling())]))
"""
    subprocess.run([sys.executable, "-c", program, folder], check=True)


def test_the_context_follows_yarn_a_mistrals_window_and_the_flag(tmp_path):
    yarn, mistral = (write_tiny_model(name, tmp_path / name) for name in ("yarn", "mistral"))
    edit_config(yarn, {"max_position_embeddings": 256})
    assert [read_config(each).max_context_tokens for each in (yarn, mistral)] == [256 * 32, 4096]
    edit_config(mistral, {"sliding_window": None})
    assert [read_config(mistral, each).max_context_tokens for each in (None, 100)] == [8192, 100]
    with pytest.raises(SetupError, match="--max-model-len 8193 is more than the model's context of 8192"):
        read_config(mistral, 8193)
