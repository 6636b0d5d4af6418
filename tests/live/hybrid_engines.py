"""Real engines whose hits are less than their cached blocks: hybrid models, and speculation. The weights are random."""

import json
import shutil

from tests.live.engines import Sglang, Vllm

BLOCK_SIZE = 32
_SHARED = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 8192,
    "vocab_size": 49152,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "dtype": "float32",
}
_GEMMA = {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": 96,
    "query_pre_attn_scalar": 32,
}
_LFM = {
    "architectures": ["Lfm2ForCausalLM"],
    "model_type": "lfm2",
    "num_hidden_layers": 2,
    "layer_types": ["conv", "full_attention"],
    "conv_dim": 64,
    "block_dim": 64,
    "block_auto_adjust_ff_dim": False,
}
_LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 1}
_RANDOM_WEIGHTS = ("--load-format", "dummy")


def _write_model(config, tokenizer, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(_SHARED | config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tokenizer / name, folder)
    return folder


def vllm_windows(tokenizer, folder):
    return Vllm(_write_model(_GEMMA, tokenizer, folder), BLOCK_SIZE, *_RANDOM_WEIGHTS, cache_tokens=6400)


def vllm_states(tokenizer, folder):
    model = _write_model(_LFM, tokenizer, folder)
    return Vllm(model, BLOCK_SIZE, *_RANDOM_WEIGHTS, "--dtype", "bfloat16")


def vllm_eagle(tokenizer, folder):
    draft = _write_model(_LLAMA, tokenizer, folder / "draft")
    speculation = json.dumps({"method": "eagle", "model": str(draft), "num_speculative_tokens": 2})
    model = _write_model(_LLAMA, tokenizer, folder)
    return Vllm(model, BLOCK_SIZE, *_RANDOM_WEIGHTS, "--speculative-config", speculation, cache_tokens=3200)


def sglang_windows(tokenizer, folder):
    """SGLang's CPU attention reads the window pool at the full pool's slots, and crashes unless it is as large."""
    return Sglang(_write_model(_GEMMA, tokenizer, folder), 64, *_RANDOM_WEIGHTS, "--swa-full-tokens-ratio", 1)
