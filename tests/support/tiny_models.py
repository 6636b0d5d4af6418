"""Tiny checkpoints with random weights, the same on every platform.

tests/fixtures/greedy.json holds transformers' outputs for them: after any change here, run make_greedy.py again.
That script runs in another environment, so this module imports only numpy and safetensors.
"""

import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

VOCAB_SIZE = 512

_SHARED = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 96,
    "hidden_act": "silu",
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_CONFIGS = {
    "qwen2": {
        "architectures": ["Qwen2ForCausalLM"],
        "model_type": "qwen2",
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "rope_theta": 1000000.0,
        "use_sliding_window": False,
        "sliding_window": 16,
        "max_window_layers": 1,
        "tie_word_embeddings": True,
        "torch_dtype": "float32",
    },
    "qwen3": {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "rope_parameters": {"rope_type": "default", "rope_theta": 50000.0},
        "layer_types": ["full_attention", "full_attention"],
        "tie_word_embeddings": False,
        "dtype": "float32",
    },
    "llama3": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "rope_theta": 10000.0,
        # So short an original context puts a head's planes in all three bands, and makes short prompts feel it.
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
        "tie_word_embeddings": False,
        "torch_dtype": "float32",
    },
    "mistral": {
        "architectures": ["MistralForCausalLM"],
        "model_type": "mistral",
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 24,
        "rope_theta": 1000000.0,
        "sliding_window": 4096,
        "tie_word_embeddings": False,
        "torch_dtype": "float32",
    },
}
_CONFIGS["yarn"] = _CONFIGS["qwen3"] | {
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 500.0,
        "factor": 32.0,
        "original_max_position_embeddings": 256,
    }
}
_SHARDS = {"llama3": 3}

TINY_MODELS = tuple(_CONFIGS)


def write_tiny_model(name, folder, *, vocab_size=VOCAB_SIZE) -> Path:
    """Write the config and weights of one of `TINY_MODELS` into `folder`, and return it. No tokenizer."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {**_SHARED, **_CONFIGS[name], "vocab_size": vocab_size}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    weights = {key: _random_weight(name, key, shape) for key, shape in _shapes(config).items()}
    _save(weights, folder, _SHARDS.get(name, 1))
    return folder


def _shapes(config):
    hidden, mlp = config["hidden_size"], config["intermediate_size"]
    head_dim = config.get("head_dim", hidden // config["num_attention_heads"])
    queries, kv = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    layer = {
        "input_layernorm.weight": (hidden,),
        "self_attn.q_proj.weight": (queries, hidden),
        "self_attn.k_proj.weight": (kv, hidden),
        "self_attn.v_proj.weight": (kv, hidden),
        "self_attn.o_proj.weight": (hidden, queries),
        "post_attention_layernorm.weight": (hidden,),
        "mlp.gate_proj.weight": (mlp, hidden),
        "mlp.up_proj.weight": (mlp, hidden),
        "mlp.down_proj.weight": (hidden, mlp),
    }
    if config["model_type"] == "qwen2":
        layer |= {"self_attn.q_proj.bias": (queries,), "self_attn.k_proj.bias": (kv,), "self_attn.v_proj.bias": (kv,)}
    if config["model_type"] == "qwen3":
        layer |= {"self_attn.q_norm.weight": (head_dim,), "self_attn.k_norm.weight": (head_dim,)}

    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{key}": shape for key, shape in layer.items()}
    return shapes


def _random_weight(model, key, shape):
    # numpy promises never to change RandomState's stream, and uniform draws involve no platform's maths library.
    noise = np.random.RandomState(zlib.crc32(f"{model}/{key}".encode())).random_sample(shape) * 2 - 1
    if key.endswith(("q_norm.weight", "k_norm.weight")):
        weight = 1.5 + 0.75 * noise
    elif key.endswith("norm.weight"):
        weight = 1 + 0.5 * noise
    elif key.endswith("bias"):
        weight = 0.4 * noise
    else:
        # Large queries and keys make attention pick out single tokens, so a wrong one in the cache shows.
        gain = 2.75 if key.endswith(("q_proj.weight", "k_proj.weight")) else 2.0
        weight = noise * (gain / np.sqrt(shape[1]))
    return weight.astype(np.float32)


def _save(weights, folder, shards):
    if shards == 1:
        save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
        return
    # Dealt in turn, so that projections which are merged at load come from different files.
    files = {key: f"model-{index % shards + 1:05}-of-{shards:05}.safetensors" for index, key in enumerate(weights)}
    for file in set(files.values()):
        save_file({key: weights[key] for key in weights if files[key] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}, indent=2))
