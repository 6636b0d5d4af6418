"""Rotary position embedding, with Llama 3's scaling or YaRN.

Both stretch a context alike. Planes that turn often within the original context keep their speed, those that turn
seldom are slowed by `factor`, and those between are blended.
"""

import math

import torch
from torch import Tensor

from ..kernels.paged import Rotation
from .config import Llama3Scaling, ModelConfig, YarnScaling


class Rope:
    def __init__(self, config: ModelConfig, device: torch.device) -> None:
        self._frequencies = _frequencies(config).to(device)
        self._gain = config.rope_scaling.gain if isinstance(config.rope_scaling, YarnScaling) else 1.0

    def at(self, positions: Tensor, dtype: torch.dtype) -> Rotation:
        angles = positions[:, None, None] * self._frequencies
        cos = angles.cos().mul_(self._gain).to(dtype)
        sin = angles.sin().mul_(self._gain).to(dtype)
        return Rotation(torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1))


def _frequencies(config: ModelConfig) -> Tensor:
    """Radians per position, for each of a head's `head_dim / 2` planes."""
    exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
    frequencies = torch.pow(config.rope_theta, exponents).reciprocal()
    if (scaling := config.rope_scaling) is None:
        return frequencies
    kept = _llama3_blend(scaling, frequencies) if isinstance(scaling, Llama3Scaling) else _yarn_blend(scaling, config)
    return torch.lerp(frequencies / scaling.factor, frequencies, kept.clamp(0, 1))


def _llama3_blend(scaling: Llama3Scaling, frequencies: Tensor) -> Tensor:
    """Linear in a plane's number of turns."""
    turns = frequencies * (scaling.original_max_position_embeddings / math.tau)
    return (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)


def _yarn_blend(scaling: YarnScaling, config: ModelConfig) -> Tensor:
    """Linear in a plane's index, between the planes that make `beta_fast` and `beta_slow` turns."""
    planes = config.head_dim // 2
    first_turns = scaling.original_max_position_embeddings / math.tau
    fast = planes * math.log(first_turns / scaling.beta_fast, config.rope_theta)
    slow = planes * math.log(first_turns / scaling.beta_slow, config.rope_theta)
    if scaling.truncate:
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, config.head_dim - 1)
    return 1 - (torch.arange(planes) - fast) / (slow - fast or 1e-3)
