"""The small CUDA kernels against their references, on sizes that fill no tile."""

import pytest
import torch
from torch.testing import assert_close

from tests.support.cuda import DEVICE, HALVES
from triton_lm.kernels.cuda import elementwise as cuda
from triton_lm.kernels.reference import elementwise as reference

pytestmark = [pytest.mark.kernel, pytest.mark.parametrize("dtype", [torch.float32, *HALVES])]


def random(dtype, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, dtype)


def assert_equal_but_for_rounding(got, expected, dtype):
    tolerance = max(1e-5, 4 * torch.finfo(dtype).eps)
    assert_close(got, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("width", [7, 1100])
def test_silu_gate(dtype, width):
    x = 4 * random(dtype, 1, 3, 2 * width)
    assert_equal_but_for_rounding(cuda.silu_gate(x), reference.silu_gate(x), dtype)


@pytest.mark.parametrize("width", [24, 2560])
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("kind", ["rms", "rms in fp32", "layer", "layer with a bias"])
def test_norm(dtype, width, adds, kind):
    x, addend = (300 * random(dtype, 2, 3, 2, width) + 50).transpose(1, 2)  # squares overflow fp16
    weight, bias = random(dtype, 2, width)
    arguments = (
        *(x, addend if adds else None, weight.float() if "fp32" in kind else weight),
        *(bias if "bias" in kind else None, 1e-5, "layer" in kind),
    )
    assert_equal_but_for_rounding(cuda.norm(*arguments), reference.norm(*arguments), dtype)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("size", "width"), [(128, 128), (80, 64), (24, 6)])
@pytest.mark.parametrize("heads", [[11, 3], [9]])
def test_rotary(dtype, interleaved, size, width, heads):
    qkv = random(dtype, 1, 3, sum(heads) + 2, size).transpose(1, 2)
    inputs = qkv.split([*heads, 2], 1)[:-1]
    cos, sin = random(dtype, 1, 3, width if interleaved else 2 * width).sin().chunk(2, -1)
    arguments = inputs, cos, sin, interleaved
    assert_equal_but_for_rounding(cuda.rotary(*arguments), reference.rotary(*arguments), dtype)
