"""Rotary position embedding, with Llama 3's scaling."""

import math

import torch
from torch import Tensor

from .config import ModelConfig


def rope_frequencies(config: ModelConfig) -> Tensor:
    """Radians per position, for each of a head's `head_dim / 2` planes."""
    exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
    frequencies = torch.pow(config.rope_theta, exponents).reciprocal()
    if (scaling := config.rope_scaling) is None:
        return frequencies
    # Planes that turn often within the original context keep their speed, those that turn seldom are slowed by
    # `factor`, and those between are blended.
    turns = frequencies * (scaling.original_max_position_embeddings / math.tau)
    kept = ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
    return torch.lerp(frequencies / scaling.factor, frequencies, kept)


class Rotation:
    """The rotation of one step's tokens, shared by all layers. Element `i` of a head pairs with `i + head_dim / 2`."""

    def __init__(self, frequencies: Tensor, positions: Tensor, dtype: torch.dtype) -> None:
        angles = positions[:, None, None] * frequencies
        cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
        self._cos = torch.cat([cos, cos], dim=-1)
        self._sin = torch.cat([-sin, sin], dim=-1)

    def __call__(self, heads: Tensor) -> Tensor:
        partners = heads.roll(heads.shape[-1] // 2, dims=-1)
        return torch.addcmul(heads * self._cos, partners, self._sin)
