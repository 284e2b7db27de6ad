"""The small operations in fp32, with the reference's signatures."""

import torch
from torch import Tensor

from ..reference import elementwise as reference
from .library import WIDEST_VECTOR, Kernel, address, call, dense


def silu_gate(x: Tensor) -> Tensor:
    *shape, width = x.shape
    if width % (2 * WIDEST_VECTOR):
        return reference.silu_gate(x)
    x, y = dense(x, width), x.new_empty((*shape, width // 2))
    call(Kernel.SILU_GATE, address(x), address(y), x.numel() // width, width // 2)
    return y


def gelu(x: Tensor, uses_tanh: bool) -> Tensor:
    if x.shape[-1] % WIDEST_VECTOR or x.dtype != torch.float32:
        return reference.gelu(x, uses_tanh)
    x, y = dense(x, x.shape[-1]), x.new_empty(x.shape)
    call(Kernel.GELU, address(x), address(y), x.numel(), uses_tanh)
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
    if size % 8 or (addend is not None and addend.shape != x.shape):
        return reference.norm(x, addend, weight, bias, epsilon, centered)
    x, weight = dense(x, size), dense(weight, size)
    addend, bias = (None if term is None else dense(term, size) for term in (addend, bias))
    total, y = x if addend is None else torch.empty_like(x), torch.empty_like(x)
    addresses = map(address, (x, addend, total, weight, bias, y))
    call(Kernel.NORM, *addresses, x.numel() // size, size, float(epsilon), centered)
    return total, y


def rotary(
    inputs: tuple[Tensor, ...], cos: Tensor, sin: Tensor, interleaved: bool
) -> tuple[Tensor, ...]:
    pairs = cos.shape[2] if interleaved else cos.shape[2] // 2
    is_plain = all((x.dtype, x.stride(-1)) == (torch.float32, 1) for x in (*inputs, cos, sin))
    fits = all(x.shape[2] == cos.shape[1] and x.shape[3] >= 2 * pairs for x in inputs)
    if not (is_plain and fits and (cos.shape, cos.stride(1)) == (sin.shape, sin.stride(1))):
        return reference.rotary(inputs, cos, sin, interleaved)

    def rotate(x: Tensor) -> Tensor:
        _, heads, tokens, size = x.shape
        y = x.new_empty((1, tokens, heads, size))
        source, angles = (address(x), *x.stride()[1:3]), (address(cos), address(sin), cos.stride(1))
        call(Kernel.ROTATE, *source, *angles, address(y), heads, tokens, size, pairs, interleaved)
        return y.transpose(1, 2)

    return tuple(map(rotate, inputs))
