"""The decoder that Llama, Mistral, Qwen2 and Qwen3 share. They differ only in biases and a norm on queries and keys."""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import embedding

from ..kernels.paged import Batch, Kernels, Norm, Rotation
from .config import ModelConfig
from .linear import Linear
from .rope import Rope


class Weights(Protocol):
    """Where the layers get their tensors: a `Checkpoint`, or random weights in tests and benchmarks."""

    device: torch.device
    dtype: torch.dtype
    loaded_bytes: int
    digest: int  # of all that has been loaded

    def load(self, name: str, *shape: int) -> Tensor: ...


def _projection(weights: Weights, inputs: int, outputs: dict[str, int], bias: bool) -> Linear:
    """Linear maps of one input, merged into one matrix product."""
    matrices = [weights.load(f"{name}.weight", size, inputs) for name, size in outputs.items()]
    return Linear(
        torch.cat(matrices) if len(matrices) > 1 else matrices[0],
        torch.cat([weights.load(f"{name}.bias", size) for name, size in outputs.items()]) if bias else None,
    )


def _norm(config: ModelConfig, weights: Weights, name: str) -> Norm:
    return Norm(weights.load(f"{name}.weight", config.hidden_size), config.norm_eps)


class _Layer:
    """One decoder layer.

    Each half takes an update that is not yet added to the residual, so the add fuses with its norm.
    """

    def __init__(self, config: ModelConfig, weights: Weights, layer: int) -> None:
        self._layer = layer
        self._head_dim = config.head_dim
        name = f"model.layers.{layer}"
        size = config.hidden_size
        attention = f"{name}.self_attn"
        mlp = f"{name}.mlp"
        query_size = config.heads * config.head_dim
        kv_size = config.kv_heads * config.head_dim
        qkv_sizes = {f"{attention}.q_proj": query_size, f"{attention}.k_proj": kv_size, f"{attention}.v_proj": kv_size}
        self._attention_norm = _norm(config, weights, f"{name}.input_layernorm")
        self._qkv = _projection(weights, size, qkv_sizes, config.qkv_bias)
        self._output = _projection(weights, query_size, {f"{attention}.o_proj": size}, config.output_bias)
        self._head_norm = None
        if config.qk_norm:
            query_gain = weights.load(f"{attention}.q_norm.weight", config.head_dim)
            key_gain = weights.load(f"{attention}.k_norm.weight", config.head_dim)
            gains = torch.stack([query_gain] * config.heads + [key_gain] * config.kv_heads)
            self._head_norm = Norm(gains, config.norm_eps)
        gate_up_sizes = {f"{mlp}.gate_proj": config.mlp_size, f"{mlp}.up_proj": config.mlp_size}
        self._feed_forward_norm = _norm(config, weights, f"{name}.post_attention_layernorm")
        self._gate_up = _projection(weights, size, gate_up_sizes, config.mlp_bias)
        self._down = _projection(weights, config.mlp_size, {f"{mlp}.down_proj": size}, config.mlp_bias)

    def take(self, other: "_Layer") -> None:
        for name, own in vars(self).items():
            if isinstance(own, Linear):
                own.take(getattr(other, name))
            elif isinstance(own, Norm):
                own.weight.copy_(getattr(other, name).weight)

    def attend(self, update: Tensor, residual: Tensor, rotation: Rotation, kernels: Kernels) -> Tensor:
        qkv = self._qkv(kernels.add_norm(update, residual, self._attention_norm))
        queries = kernels.write(self._layer, qkv.view(qkv.shape[0], -1, self._head_dim), rotation, self._head_norm)
        return kernels.attend(self._layer, queries).flatten(1)

    def feed_forward(self, attended: Tensor, residual: Tensor, kernels: Kernels) -> Tensor:
        hidden = kernels.add_norm(self._output(attended), residual, self._feed_forward_norm)
        return self._down(kernels.gate(self._gate_up(hidden)))


class Transformer:
    """The model's weights and forward pass. Attention and the fused operations come from the step's `Kernels`."""

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        self.config = config
        self.device = weights.device
        self.dtype = weights.dtype
        table_shape = (config.vocab_size, config.hidden_size)
        self._embeddings = weights.load("model.embed_tokens.weight", *table_shape)
        self._layers = [_Layer(config, weights, layer) for layer in range(config.layers)]
        self._norm = _norm(config, weights, "model.norm")
        self._head = Linear(
            self._embeddings if config.tied_embeddings else weights.load("lm_head.weight", *table_shape)
        )
        self._rope = Rope(config, self.device)
        self.weight_bytes = weights.loaded_bytes
        self.weights_digest = weights.digest

    def reload(self, weights: Weights) -> None:
        """Overwrites the weights, one layer at a time, in the constructor's order for an equal digest."""
        config = self.config
        self._embeddings.copy_(weights.load("model.embed_tokens.weight", *self._embeddings.shape))
        for number, layer in enumerate(self._layers):
            layer.take(_Layer(config, weights, number))
        self._norm.weight.copy_(_norm(config, weights, "model.norm").weight)
        head = self._embeddings if config.tied_embeddings else weights.load("lm_head.weight", *self._embeddings.shape)
        self._head.take(Linear(head))
        self.weights_digest = weights.digest

    def forward(self, batch: Batch, kernels: Kernels, wanted: Tensor | None = None) -> Tensor:
        """The final state of the `wanted` tokens, or of all. Leaves every token's keys and values in the cache."""
        rotation = self._rope.at(batch.positions, self.dtype)
        update = embedding(batch.tokens, self._embeddings)
        residual = torch.zeros_like(update)
        for layer in self._layers:
            attended = layer.attend(update, residual, rotation, kernels)
            if wanted is not None and layer is self._layers[-1]:
                attended = attended[wanted]
                residual = residual[wanted]
            update = layer.feed_forward(attended, residual, kernels)
        return kernels.add_norm(update, residual, self._norm)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden).float()
