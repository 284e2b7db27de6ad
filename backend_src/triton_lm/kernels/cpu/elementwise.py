"""The small operations in fp32, with the reference's signatures."""

import torch
from torch import Tensor

from ..reference import elementwise as reference
from .library import Kernel, call, dense

_LANES = 8  # floats in a vector; other widths go to the reference


def silu_gate(x: Tensor) -> Tensor:
    *shape, width = x.shape
    if width % (2 * _LANES):
        return reference.silu_gate(x)
    x, y = dense(x, width), x.new_empty((*shape, width // 2))
    call(Kernel.SILU_GATE, x.data_ptr(), y.data_ptr(), x.numel() // width, width // 2)
    return y


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    size = weight.numel()
    if size % _LANES:
        return reference.rms_norm(x, weight, epsilon)
    x, weight = dense(x, size), dense(weight, size)
    y, rows = torch.empty_like(x), x.numel() // size
    call(Kernel.RMS_NORM, x.data_ptr(), weight.data_ptr(), y.data_ptr(), rows, size, float(epsilon))
    return y


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    _, heads, tokens, size = x.shape
    if x.stride(3) != 1 or x.dtype is not torch.float32:
        return reference.rotary(x, cos, sin)
    cos, sin, y = dense(cos, size), dense(sin, size), x.new_empty(x.shape)
    addresses = (cos.data_ptr(), sin.data_ptr(), y.data_ptr())
    call(Kernel.ROTATE, x.data_ptr(), x.stride(1), x.stride(2), *addresses, heads, tokens, size)
    return y
