"""Rotary position embedding, with Llama 3's scaling."""

import math

import torch
from torch import Tensor

from ..kernels.paged import Rotation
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


def rotation_at(frequencies: Tensor, positions: Tensor, dtype: torch.dtype) -> Rotation:
    angles = positions[:, None, None] * frequencies
    cos = angles.cos().to(dtype)
    sin = angles.sin().to(dtype)
    return Rotation(torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1))
