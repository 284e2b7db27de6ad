"""The formats to which a load can round weights. A new one is a function and a `Format` here."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..kernels.reference.matrix import INT8_GROUP, Int8Matrix, Matrix

_AT_ONCE = 1 << 20  # this many weights, to bound the fp32 scratch memory


class Format(NamedTuple):
    # Takes floats [outputs, inputs], and the dtype of the activations that they will multiply.
    round: Callable[[Tensor, torch.dtype], Matrix]
    bytes_per_weight: float


def _int8(weight: Tensor, dtype: torch.dtype, group_size: int = 0) -> Int8Matrix:
    """Rounds to the nearest code, with one scale for each `group_size` inputs, or for each row."""
    outputs, inputs = weight.shape
    group_size = group_size or inputs
    groups = -(-inputs // group_size)
    scale_dtype = torch.float32 if group_size == inputs else dtype
    codes = weight.new_empty((outputs, groups, group_size), dtype=torch.int8)
    scales = weight.new_empty((outputs, groups, 1), dtype=scale_dtype)
    height = max(1, _AT_ONCE // inputs)
    for start in range(0, outputs, height):
        rows = slice(start, start + height)
        part = pad(weight[rows].float(), (0, -inputs % group_size)).unflatten(1, (groups, -1))
        scales[rows] = part.abs().amax(2, keepdim=True) / 127
        codes[rows] = (part / scales[rows]).nan_to_num(0).round().clamp(-127, 127)
    return Int8Matrix(codes, scales, inputs)


INT8_ROWS = Format(_int8, 1)
INT8_GROUPS = Format(partial(_int8, group_size=INT8_GROUP), 1 + 4 / INT8_GROUP)
