"""The decoder that Llama, Qwen2 and Qwen3 share. They differ only in biases and a norm on queries and keys."""

import torch
from torch import Tensor
from torch.nn.functional import embedding, rms_norm, silu

from ..kernels.paged import PagedAttention
from .checkpoint import Checkpoint
from .config import ModelConfig
from .linear import linear
from .rope import Rotation, rope_frequencies


class _Projection:
    """Linear maps of one input, merged into one matrix product."""

    def __init__(self, checkpoint: Checkpoint, inputs: int, outputs: dict[str, int], bias: bool) -> None:
        self._weight = torch.cat([checkpoint.load(f"{name}.weight", size, inputs) for name, size in outputs.items()])
        self._bias = (
            torch.cat([checkpoint.load(f"{name}.bias", size) for name, size in outputs.items()]) if bias else None
        )

    def __call__(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self._weight, self._bias)


class _Norm:
    def __init__(self, checkpoint: Checkpoint, name: str, size: int, eps: float) -> None:
        self._weight = checkpoint.load(f"{name}.weight", size)
        self._eps = eps

    def __call__(self, hidden: Tensor) -> Tensor:
        return rms_norm(hidden, self._weight.shape, self._weight, self._eps)


class _SelfAttention:
    def __init__(self, config: ModelConfig, checkpoint: Checkpoint, layer: int) -> None:
        self._config = config
        self._layer = layer
        name = f"model.layers.{layer}.self_attn"
        query_size, kv_size = config.heads * config.head_dim, config.kv_heads * config.head_dim
        qkv_sizes = {f"{name}.q_proj": query_size, f"{name}.k_proj": kv_size, f"{name}.v_proj": kv_size}
        self._qkv = _Projection(checkpoint, config.hidden_size, qkv_sizes, config.qkv_bias)
        self._output = _Projection(checkpoint, query_size, {f"{name}.o_proj": config.hidden_size}, config.output_bias)
        self._qk_gains = None
        if config.qk_norm:
            query_gain = checkpoint.load(f"{name}.q_norm.weight", config.head_dim)
            key_gain = checkpoint.load(f"{name}.k_norm.weight", config.head_dim)
            self._qk_gains = torch.stack([query_gain] * config.heads + [key_gain] * config.kv_heads)

    def __call__(self, hidden: Tensor, rotation: Rotation, attention: PagedAttention) -> Tensor:
        config = self._config
        qkv = self._qkv(hidden).view(len(hidden), -1, config.head_dim)
        qk, values = qkv[:, : -config.kv_heads], qkv[:, -config.kv_heads :]
        if self._qk_gains is not None:
            qk = rms_norm(qk, [config.head_dim], eps=config.norm_eps) * self._qk_gains
        qk = rotation(qk)
        attention.write(self._layer, qk[:, config.heads :], values)
        return self._output(attention.attend(self._layer, qk[:, : config.heads]).flatten(1))


class _FeedForward:
    def __init__(self, config: ModelConfig, checkpoint: Checkpoint, layer: int) -> None:
        name = f"model.layers.{layer}.mlp"
        gate_up_sizes = {f"{name}.gate_proj": config.mlp_size, f"{name}.up_proj": config.mlp_size}
        self._gate_up = _Projection(checkpoint, config.hidden_size, gate_up_sizes, config.mlp_bias)
        self._down = _Projection(
            checkpoint, config.mlp_size, {f"{name}.down_proj": config.hidden_size}, config.mlp_bias
        )

    def __call__(self, hidden: Tensor) -> Tensor:
        gate, up = self._gate_up(hidden).chunk(2, dim=-1)
        return self._down(silu(gate).mul_(up))


class _Layer:
    def __init__(self, config: ModelConfig, checkpoint: Checkpoint, layer: int) -> None:
        name, size, eps = f"model.layers.{layer}", config.hidden_size, config.norm_eps
        self._attention_norm = _Norm(checkpoint, f"{name}.input_layernorm", size, eps)
        self._self_attention = _SelfAttention(config, checkpoint, layer)
        self._feed_forward_norm = _Norm(checkpoint, f"{name}.post_attention_layernorm", size, eps)
        self._feed_forward = _FeedForward(config, checkpoint, layer)

    def __call__(self, hidden: Tensor, rotation: Rotation, attention: PagedAttention) -> Tensor:
        hidden = hidden + self._self_attention(self._attention_norm(hidden), rotation, attention)
        return hidden + self._feed_forward(self._feed_forward_norm(hidden))


class Transformer:
    def __init__(self, config: ModelConfig, checkpoint: Checkpoint) -> None:
        self.config = config
        self.device = checkpoint.device
        self.dtype = checkpoint.dtype
        table_shape = (config.vocab_size, config.hidden_size)
        self._embeddings = checkpoint.load("model.embed_tokens.weight", *table_shape)
        self._layers = [_Layer(config, checkpoint, layer) for layer in range(config.layers)]
        self._norm = _Norm(checkpoint, "model.norm", config.hidden_size, config.norm_eps)
        self._head = self._embeddings if config.tied_embeddings else checkpoint.load("lm_head.weight", *table_shape)
        self._frequencies = rope_frequencies(config).to(self.device)
        self.weight_bytes = checkpoint.loaded_bytes

    def forward(self, tokens: Tensor, positions: Tensor, attention: PagedAttention) -> Tensor:
        """The last layer's state of each token. Leaves the tokens' keys and values in the cache."""
        rotation = Rotation(self._frequencies, positions, self.dtype)
        hidden = embedding(tokens, self._embeddings)
        for layer in self._layers:
            hidden = layer(hidden, rotation, attention)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return linear(self._norm(hidden), self._head).float()
