"""A checkpoint's configuration: what shape the model has, and whether this engine can run it."""

import logging
import math
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from ..files.text_files import load_text
from ..protocol.errors import SetupError

_T = TypeVar("_T")
_Count = Annotated[int, Meta(gt=0)]
_Positive = Annotated[float, Meta(gt=0)]

log = logging.getLogger("warmroute.model")

_ARCHITECTURES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
}
_DEFAULT_CONTEXT_TOKENS = {"llama": 2048, "mistral": 131072, "qwen2": 32768, "qwen3": 32768}


class Llama3Scaling(Struct, frozen=True):
    """The `rope_scaling` of Llama 3.1 and later, under the names that config.json gives it."""

    factor: _Positive
    low_freq_factor: _Positive
    high_freq_factor: _Positive
    original_max_position_embeddings: _Count


class YarnScaling(Struct, frozen=True):
    """YaRN's `rope_scaling`, under the names that config.json gives it."""

    factor: _Positive
    original_max_position_embeddings: _Count
    beta_fast: _Positive = 32
    beta_slow: _Positive = 1
    truncate: bool = True
    attention_factor: _Positive | None = None
    mscale: float = 0
    mscale_all_dim: float = 0

    @property
    def gain(self) -> float:
        """On queries and keys. It sharpens attention, which a longer context would flatten."""
        growth = 0.1 * math.log(max(1, self.factor))
        if self.attention_factor:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth


RopeScaling = Llama3Scaling | YarnScaling | None


class ModelConfig(Struct, frozen=True, kw_only=True):
    """The shape of a Llama, Mistral, Qwen2 or Qwen3 model, with each family's defaults filled in."""

    layers: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    max_context_tokens: int
    norm_eps: float
    rope_theta: float
    rope_scaling: RopeScaling
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied_embeddings: bool
    checkpoint_dtype: str | None
    eos_token_ids: frozenset[int]

    def arithmetic(self) -> "ModelConfig":
        """Without the fields that change no result of a forward pass."""
        return msgspec.structs.replace(self, eos_token_ids=frozenset(), max_context_tokens=0, checkpoint_dtype=None)


class _Identity(Struct):
    """Read before the rest, since another architecture's file need not have the other fields."""

    architectures: list[str] | None = None
    model_type: str | None = None
    quantization_config: dict[str, Any] | None = None


class _ConfigFile(Struct):
    num_hidden_layers: _Count
    hidden_size: _Count
    intermediate_size: _Count
    num_attention_heads: _Count
    vocab_size: _Count
    num_key_value_heads: _Count | None = None
    head_dim: _Count | None = None
    max_position_embeddings: _Count | None = None
    rms_norm_eps: float = 1e-6
    hidden_act: str = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    rope_theta: _Positive = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28
    layer_types: list[str] | None = None
    dtype: str | None = None
    torch_dtype: str | None = None
    eos_token_id: int | list[int] | None = None


class _GenerationFile(Struct):
    eos_token_id: int | list[int] | None = None


def read_json(path: Path, schema: type[_T]) -> _T:
    try:
        return msgspec.json.decode(load_text(path), type=schema)
    except msgspec.DecodeError as error:
        raise SetupError(f"{path} is not valid: {error}") from error


def read_config(folder: Path, context_tokens: int | None = None) -> ModelConfig:
    """`context_tokens` shortens the model's own context."""
    path = folder / "config.json"
    family = _family(read_json(path, _Identity))
    file = read_json(path, _ConfigFile)
    if file.hidden_act not in ("silu", "swish"):
        raise SetupError(f"the activation {file.hidden_act!r} is not supported; only silu is")
    if family != "mistral" and _uses_sliding_window(file):
        raise SetupError("the model uses sliding-window attention, which is not supported")
    heads = file.num_attention_heads
    kv_heads = file.num_key_value_heads or (8 if family == "mistral" else heads)
    if heads % kv_heads:
        raise SetupError(f"{path} is not valid: {heads} attention heads cannot share {kv_heads} key-value heads")
    own_context_tokens = file.max_position_embeddings or _DEFAULT_CONTEXT_TOKENS[family]
    rope_theta, rope_scaling = _rope(file, own_context_tokens, path)
    if isinstance(rope_scaling, YarnScaling):
        own_context_tokens = int(rope_scaling.original_max_position_embeddings * rope_scaling.factor)
    if family == "mistral" and file.sliding_window and file.sliding_window < own_context_tokens:
        own_context_tokens = file.sliding_window  # within which it changes nothing
        log.warning("the context is cut to the model's sliding window, of %d tokens", own_context_tokens)
    if context_tokens and context_tokens > own_context_tokens:
        raise SetupError(f"--max-model-len {context_tokens} is more than the model's context of {own_context_tokens}")
    return ModelConfig(
        layers=file.num_hidden_layers,
        hidden_size=file.hidden_size,
        mlp_size=file.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=file.head_dim or (128 if family == "qwen3" else file.hidden_size // heads),
        vocab_size=file.vocab_size,
        max_context_tokens=context_tokens or own_context_tokens,
        norm_eps=file.rms_norm_eps,
        rope_theta=rope_theta,
        rope_scaling=rope_scaling,
        qkv_bias=family == "qwen2" or (family != "mistral" and file.attention_bias),
        output_bias=family in ("llama", "qwen3") and file.attention_bias,
        mlp_bias=family == "llama" and file.mlp_bias,
        qk_norm=family == "qwen3",
        tied_embeddings=file.tie_word_embeddings,
        checkpoint_dtype=file.dtype or file.torch_dtype,
        eos_token_ids=_eos_token_ids(file, folder / "generation_config.json"),
    )


def _family(identity: _Identity) -> str:
    if identity.architectures:
        name = identity.architectures[0]
        family = _ARCHITECTURES.get(name, "")
    else:
        name = identity.model_type or "(none named)"
        family = name
    if family not in _ARCHITECTURES.values():
        raise SetupError(f"the architecture {name} is not supported; use one of {', '.join(_ARCHITECTURES)}")
    if identity.quantization_config:
        method = identity.quantization_config.get("quant_method", "an unnamed method")
        raise SetupError(f"the checkpoint is quantized with {method}; use one in bfloat16, float16 or float32")
    return family


def _uses_sliding_window(file: _ConfigFile) -> bool:
    if file.layer_types is not None:
        return any(kind != "full_attention" for kind in file.layer_types)
    # Qwen checkpoints name a window even when it is off, or starts after their last layer.
    return (
        file.use_sliding_window and file.sliding_window is not None and file.max_window_layers < file.num_hidden_layers
    )


def _rope(file: _ConfigFile, context_tokens: int, path: Path) -> tuple[float, RopeScaling]:
    # `rope_parameters` is the newer spelling of `rope_scaling`, and takes in `rope_theta` too.
    parameters = {**(file.rope_parameters or {}), **(file.rope_scaling or {})}
    kind = _rope_type(file.rope_scaling) or _rope_type(file.rope_parameters) or "default"
    if kind not in ("default", "llama3", "yarn"):
        raise SetupError(f"the RoPE type {kind!r} is not supported; only 'default', 'llama3' and 'yarn' are")
    if parameters.get("partial_rotary_factor", file.partial_rotary_factor) not in (None, 1):
        raise SetupError("RoPE over part of a head (partial_rotary_factor) is not supported")
    try:
        theta: float = msgspec.convert(parameters.get("rope_theta", file.rope_theta), _Positive)
        if kind == "yarn":
            given = {name: value for name, value in parameters.items() if value is not None}
            return theta, msgspec.convert({"original_max_position_embeddings": context_tokens} | given, YarnScaling)
        return theta, msgspec.convert(parameters, Llama3Scaling) if kind == "llama3" else None
    except msgspec.ValidationError as error:
        raise SetupError(f"the RoPE parameters in {path} are not valid: {error}") from error


def _rope_type(parameters: dict[str, Any] | None) -> object:
    return parameters and parameters.get("rope_type", parameters.get("type"))


def _eos_token_ids(file: _ConfigFile, generation_path: Path) -> frozenset[int]:
    generation = read_json(generation_path, _GenerationFile) if generation_path.exists() else _GenerationFile()
    ids: set[int] = set()
    for named in (file.eos_token_id, generation.eos_token_id):
        ids.update([named] if isinstance(named, int) else named or [])
    return frozenset(ids)
