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


def norm(
    x: Tensor,
    addend: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    epsilon: float,
    centered: bool,
) -> tuple[Tensor, Tensor]:
    size = weight.numel()
    if centered or size % _LANES:
        return reference.norm(x, addend, weight, bias, epsilon, centered)
    total, weight = dense(x if addend is None else x + addend, size), dense(weight, size)
    y = torch.empty_like(total)
    addresses = (total.data_ptr(), weight.data_ptr(), y.data_ptr())
    call(Kernel.RMS_NORM, *addresses, x.numel() // size, size, float(epsilon))
    return total, y


def rotary(
    inputs: tuple[Tensor, ...], cos: Tensor, sin: Tensor, interleaved: bool
) -> tuple[Tensor, ...]:
    size = cos.shape[2]
    if interleaved or any(
        (x.shape[3], x.stride(3), x.dtype) != (size, 1, torch.float32) for x in inputs
    ):
        return reference.rotary(inputs, cos, sin, interleaved)
    cos, sin = dense(cos, size), dense(sin, size)
    outputs = tuple(x.new_empty(x.shape) for x in inputs)
    for x, y in zip(inputs, outputs, strict=True):
        addresses = (cos.data_ptr(), sin.data_ptr(), y.data_ptr())
        call(Kernel.ROTATE, x.data_ptr(), x.stride(1), x.stride(2), *addresses, *x.shape[1:])
    return outputs
