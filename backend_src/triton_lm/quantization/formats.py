"""The formats to which a load can round weights. A new one is a function and a `Format` here."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..kernels.reference.grouped import Code, GroupedMatrix, pack_nibbles
from ..kernels.reference.matrix import INT8_GROUP, Int8Matrix, Matrix
from . import int4

# This many weights, to bound the fp32 scratch memory. A CPU's should stay in its cache.
_AT_ONCE = 1 << 21
_AT_ONCE_ON_CPU = 1 << 17
_NF4_GROUP = 64  # as in bitsandbytes
_INT4_GROUP = 32  # 64 saves a tenth of the memory, and predicts clearly worse


class Format(NamedTuple):
    # Takes floats [outputs, inputs], and the dtype of the activations that they will multiply.
    round: Callable[[Tensor, torch.dtype], Matrix]
    bytes_per_weight: float


def _in_parts(weight: Tensor, group_size: int) -> Iterator[tuple[slice, Tensor]]:
    """Some rows at a time, as fp32 [rows, groups, size]."""
    outputs, inputs = weight.shape
    height = max(1, (_AT_ONCE_ON_CPU if weight.is_cpu else _AT_ONCE) // inputs)
    for start in range(0, outputs, height):
        rows = slice(start, start + height)
        padded = pad(weight[rows].float(), (0, -inputs % group_size)).contiguous()
        yield rows, padded.unflatten(1, (-1, group_size))


def _by_groups(
    weight: Tensor, group_size: int, round_groups: Callable[[Tensor], tuple[Tensor, ...]]
) -> list[Tensor]:
    """Joins the results of `round_groups` for all the parts."""
    outputs = len(weight)
    joined: list[Tensor] = []
    for rows, groups in _in_parts(weight, group_size):
        parts = round_groups(groups)
        joined = joined or [part.new_empty((outputs, *part.shape[1:])) for part in parts]
        for whole, part in zip(joined, parts, strict=True):
            whole[rows] = part
    return joined


def _int8(weight: Tensor, dtype: torch.dtype, group_size: int = 0) -> Int8Matrix:
    """Rounds to the nearest code, with one scale for each `group_size` inputs, or for each row."""
    inputs = weight.shape[1]
    group_size = group_size or inputs
    scale_dtype = torch.float32 if group_size == inputs else dtype

    def round_groups(groups: Tensor) -> tuple[Tensor, Tensor]:
        scales = (groups.abs().amax(2, keepdim=True) / 127).to(scale_dtype)
        codes = (groups / scales).nan_to_num(0).round().clamp(-127, 127)
        return codes.to(torch.int8), scales

    codes, scales = _by_groups(weight, group_size, round_groups)
    return Int8Matrix(codes, scales, inputs)


def _nf4(weight: Tensor, dtype: torch.dtype) -> GroupedMatrix:
    """As bitsandbytes rounds, except that no group runs on into the next row."""
    numbers = Code.NF4.numbers
    midpoints = ((numbers[:-1] + numbers[1:]) / 2).tolist()

    def round_groups(groups: Tensor) -> tuple[Tensor, Tensor]:
        scales = groups.abs().amax(2, keepdim=True)
        scaled = (groups / scales).nan_to_num(0)
        codes = torch.zeros_like(scaled)
        is_above = torch.empty_like(scaled)
        for midpoint in midpoints:  # several times as fast as torch.bucketize
            codes += torch.gt(scaled, midpoint, out=is_above)
        return pack_nibbles(codes.to(torch.uint8)), scales[..., 0]

    codes, scales = _by_groups(weight, _NF4_GROUP, round_groups)
    return GroupedMatrix(Code.NF4, codes, scales, weight.shape[1])


def _int4(weight: Tensor, dtype: torch.dtype) -> GroupedMatrix:
    costs = int4.column_costs(groups for _, groups in _in_parts(weight, _INT4_GROUP))

    def round_groups(groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        codes, scales, zeros = int4.round_groups(groups, costs, dtype)
        nibbles = pack_nibbles(codes.add_(8).to(torch.uint8))
        return nibbles, scales[..., 0], zeros[..., 0].to(torch.int8)

    codes, scales, zeros = _by_groups(weight, _INT4_GROUP, round_groups)
    return GroupedMatrix(Code.INT4, codes, scales, weight.shape[1], zeros)


INT8_ROWS = Format(_int8, 1)
INT8_GROUPS = Format(partial(_int8, group_size=INT8_GROUP), 1 + 4 / INT8_GROUP)
NF4 = Format(_nf4, 0.5 + 4 / _NF4_GROUP)
INT4 = Format(_int4, 0.5 + 5 / _INT4_GROUP)
