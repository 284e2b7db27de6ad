"""The small operations between a model's matrix products."""

import torch
from torch import Tensor
from torch.nn import functional


def silu_gate(x: Tensor) -> Tensor:
    """[..., 2n] -> [..., n]: SiLU of the first half, times the second half."""
    gate, up = x.chunk(2, -1)
    return functional.silu(gate) * up


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """The arithmetic has the dtype of `weight`, which may be wider than that of `x`."""
    return functional.rms_norm(x.to(weight.dtype), weight.shape, weight, epsilon).to(x)


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate x [1, heads, tokens, size] by cos and sin [1, tokens, size].

    Element i of a head is paired with element i + size / 2.
    """
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin
