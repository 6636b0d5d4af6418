"""The matrix product of every projection, by the fastest route that this build of torch has."""

import platform

import torch
from torch import Tensor

# For float32 torch calls MKL, which runs at about half of oneDNN's speed on AMD processors. The operator that reaches
# oneDNN is the one that torch.compile emits. It is not public, so it is looked for and never required.
_HAS_ONEDNN = platform.machine() == "x86_64" and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def linear(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _HAS_ONEDNN and weight.is_cpu and weight.dtype == torch.float32:
        product: Tensor = torch.ops.mkldnn._linear_pointwise.default(hidden, weight, bias, "none", [], "")
        return product
    return torch.nn.functional.linear(hidden, weight, bias)
