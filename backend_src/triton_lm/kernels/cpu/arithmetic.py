"""Replays torch's sums, products and copies in C, where they give the very same bits.

Between two matrix products the CPU's caches are cold, and a call to torch costs far more than the
arithmetic of a small step.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from .library import Kernel, address, encode_call

aten = torch.ops.aten
_FACTORS = {aten.neg.default: -1.0, aten.clone.default: 1.0, aten.cat.default: 1.0}


def as_kernel_call(
    op: Any, args: Any, kwargs: dict[str, Any], result: Tensor
) -> tuple[bytes, object] | None:
    """A call that fills `result` as the operator did, and what must outlive it. None if none."""
    if op in (aten.add.Tensor, aten.mul.Tensor) and not kwargs:
        operands = args
    elif op in _FACTORS:
        sources = args[0] if op is aten.cat.default else args[:1]
        operands = *sources, _FACTORS[op]
    else:
        return None
    is_plain = all(x.dtype is torch.float32 for x in (result, *operands) if isinstance(x, Tensor))
    if len(operands) != 2 or not (is_plain and result.is_cpu and result.numel()):
        return None
    order = sorted(range(result.ndim), key=result.stride, reverse=True)  # as it lies in memory
    for split in range(result.ndim):  # the dimensions from here on make a row
        size = result.permute(order).shape[split:].numel()
        with suppress(RuntimeError):  # no view has such rows
            a, b, y = (_rows(x, result.shape, order, size) for x in (*operands, result))
            if y.is_contiguous() and (size == 1 or a.stride(1) == b.stride(1) == 1):
                arrays = address(a), a.stride(0), address(b), b.stride(0), address(y)
                multiplies = op is not aten.add.Tensor
                return encode_call(Kernel.COMBINE, *arrays, len(y), size, multiplies), (a, b, y)
    return None


def _rows(x: Tensor | float, shape: torch.Size, order: list[int], size: int) -> Tensor:
    """The view [rows, size] of an operand."""
    if isinstance(x, Tensor):
        return x.expand(shape).permute(order).view(-1, size)
    return torch.full((size,), x, dtype=torch.float32).expand(shape.numel() // size, size)
