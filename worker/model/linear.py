"""The matrix product of every projection, by the fastest route that this build of torch has."""

import platform

import torch
from torch import Tensor

# For float32 torch calls MKL, which runs at about half of oneDNN's speed on AMD processors. The operators that reach
# oneDNN are those that torch.compile emits. They are not public, so they are looked for and never required.
_HAS_ONEDNN = platform.machine() == "x86_64" and all(
    hasattr(torch.ops.mkldnn, name) for name in ("_linear_pointwise", "_reorder_linear_weight")
)
_PACKED_FOR_ROWS = 512


class Linear:
    """A linear layer. On oneDNN the weight is packed once, which spares each call a pass over it."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self._packed = _HAS_ONEDNN and weight.is_cpu and weight.dtype == torch.float32
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, _PACKED_FOR_ROWS) if self._packed else weight
        self._bias = bias

    def take(self, other: "Linear") -> None:
        """In place, since CUDA graphs hold the addresses. No graph reads a packed weight."""
        self._weight = other._weight if self._packed else self._weight.copy_(other._weight)
        if self._bias is not None and other._bias is not None:
            self._bias.copy_(other._bias)

    def __call__(self, hidden: Tensor) -> Tensor:
        if not self._packed:
            return torch.nn.functional.linear(hidden, self._weight, self._bias)
        product: Tensor = torch.ops.mkldnn._linear_pointwise.default(hidden, self._weight, self._bias, "none", [], "")
        return product
