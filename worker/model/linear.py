"""The matrix product of every projection, by the fastest route that this build of torch has."""

import platform
from typing import Any

import torch
from torch import Tensor

# For float32 torch calls MKL, which runs at about half of oneDNN's speed on AMD processors. The operators that reach
# oneDNN and FBGEMM are not public, so they are looked for and never required.
_IS_X86 = platform.machine() == "x86_64"
_HAS_ONEDNN = _IS_X86 and all(
    hasattr(torch.ops.mkldnn, name) for name in ("_linear_pointwise", "_reorder_linear_weight")
)
_HAS_FBGEMM = (
    _IS_X86
    and torch.backends.quantized.engine in ("x86", "fbgemm")
    and all(hasattr(torch.ops.quantized, name) for name in ("linear_prepack_fp16", "linear_dynamic_fp16"))
)
_PACKED_FOR_ROWS = 512
# Of the largest weight. A 16-bit checkpoint loses less than this in float16, and only from its tiniest values.
_MOST_ROUNDING = 2.0**-20


class Linear:
    """A linear layer. For float32 on a CPU, its weight is packed once, which spares each call a pass over it.

    A decode step is bound by reading the weights. So values that fit in float16 are stored so, and widened as they are
    read: the arithmetic stays float32.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self._weight: Any = weight
        self._bias = bias
        self.route = "plain"
        if weight.is_cpu and weight.dtype == torch.float32:
            if _HAS_FBGEMM and _fits_float16(weight):
                self.route = "fbgemm"
                self._weight = torch.ops.quantized.linear_prepack_fp16(weight, bias)
            elif _HAS_ONEDNN:
                self.route = "onednn"
                self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, _PACKED_FOR_ROWS)

    def take(self, other: "Linear") -> None:
        """In place on a GPU, since CUDA graphs hold the addresses."""
        if self.route == other.route == "plain":
            self._weight.copy_(other._weight)
            if self._bias is not None and other._bias is not None:
                self._bias.copy_(other._bias)
        else:
            vars(self).update(vars(other))

    def __call__(self, hidden: Tensor) -> Tensor:
        product: Tensor
        if self.route == "fbgemm":
            # `op` skips a search of the arguments for tracing's fakes, which costs a fortieth of a decode step.
            product = torch.ops.quantized.linear_dynamic_fp16.default.op(hidden, self._weight)
        elif self.route == "onednn":
            product = torch.ops.mkldnn._linear_pointwise.default(hidden, self._weight, self._bias, "none", [], "")
        else:
            product = torch.nn.functional.linear(hidden, self._weight, self._bias)
        return product


def _fits_float16(weight: Tensor) -> bool:
    errors = weight.half().float().sub_(weight).abs_()
    least, most = weight.aminmax()
    return bool(errors.max() <= _MOST_ROUNDING * torch.maximum(-least, most))
