import platform

import pytest
import torch

from worker.model.linear import Linear

IS_X86 = platform.machine() == "x86_64"


@pytest.mark.parametrize(
    ("stored", "scale", "route"),
    [
        (torch.bfloat16, 1, "fbgemm"),
        (torch.float16, 1, "fbgemm"),
        (torch.float32, 1, "onednn"),
        (torch.bfloat16, 2**17, "onednn"),
        (torch.bfloat16, 2**-20, "onednn"),
    ],
)
def test_only_weights_that_fit_are_stored_in_16_bits_and_products_keep_float32s_digits(stored, scale, route):
    random = torch.Generator().manual_seed(0)
    weight, bias, hidden = (torch.randn(shape, generator=random) for shape in ((48, 80), (48,), (5, 80)))
    weight, bias = weight.to(stored).float() * scale, bias * scale
    linear = Linear(torch.zeros_like(weight), torch.zeros_like(bias))
    linear.take(Linear(weight, bias))
    assert linear.route == (route if IS_X86 else "plain")
    expected = torch.nn.functional.linear(hidden.double(), weight.double(), bias.double())
    torch.testing.assert_close(linear(hidden).double(), expected, rtol=0, atol=2e-5 * scale)
