"""The formats to which a load can round weights. A new one is a function and a `Format` here."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..kernels.reference.grouped import Code, GroupedMatrix, pack_nibbles
from ..kernels.reference.matrix import INT8_GROUP, Int8Matrix, Matrix

_AT_ONCE = 1 << 20  # this many weights, to bound the fp32 scratch memory
_NF4_GROUP = 64  # as in bitsandbytes
_INT4_GROUP = 32  # with 64, the perplexity is worse than nf4's
# Into how many steps a group's range may be cut. Beyond 15, its extremes are clipped.
_INT4_STEPS = (14.5, 15, 15.5, 16)


class Format(NamedTuple):
    # Takes floats [outputs, inputs], and the dtype of the activations that they will multiply.
    round: Callable[[Tensor, torch.dtype], Matrix]
    bytes_per_weight: float


def _by_groups(
    weight: Tensor, group_size: int, round_groups: Callable[[Tensor], tuple[Tensor, ...]]
) -> list[Tensor]:
    """`round_groups` takes some rows, as fp32 [rows, groups, group_size]. Its results are joined."""
    outputs, inputs = weight.shape
    height = max(1, _AT_ONCE // inputs)
    joined: list[Tensor] = []
    for start in range(0, outputs, height):
        rows = slice(start, start + height)
        padded = pad(weight[rows].float(), (0, -inputs % group_size)).contiguous()
        parts = round_groups(padded.unflatten(1, (-1, group_size)))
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
    numbers = Code.NF4.numbers.to(weight.device)
    midpoints = (numbers[:-1] + numbers[1:]) / 2

    def round_groups(groups: Tensor) -> tuple[Tensor, Tensor]:
        scales = groups.abs().amax(2, keepdim=True)
        codes = torch.bucketize((groups / scales).nan_to_num(0), midpoints, out_int32=True)
        return pack_nibbles(codes.to(torch.uint8)), scales[..., 0]

    codes, scales = _by_groups(weight, _NF4_GROUP, round_groups)
    return GroupedMatrix(Code.NF4, codes, scales, weight.shape[1])


def _int4(weight: Tensor, dtype: torch.dtype) -> GroupedMatrix:
    """Tries several grids on each group, and keeps the one that errs least."""

    def round_groups(groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # Each is [grids, rows, groups, 1].
        scales, zeros, errors = map(torch.stack, zip(*_int4_grids(groups), strict=True))
        best = errors.argmin(0, keepdim=True)
        scale = scales.gather(0, best)[0].to(dtype)
        zero = zeros.gather(0, best)[0]
        codes = _nearest_steps(groups, scale, zero) + zero + 8
        return pack_nibbles(codes.to(torch.uint8)), scale[..., 0], zero[..., 0].to(torch.int8)

    codes, scales, zeros = _by_groups(weight, _INT4_GROUP, round_groups)
    return GroupedMatrix(Code.INT4, codes, scales, weight.shape[1], zeros)


def _int4_grids(groups: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Each grid's scale, its zero, and its squared error less the group's squared length."""
    low = groups.amin(2, keepdim=True).clamp(max=0)
    high = groups.amax(2, keepdim=True).clamp(min=0)
    grids = []
    for count in _INT4_STEPS:
        scale = (high - low) / count
        zero = (-0.5 - (low + high) / 2 / scale).nan_to_num(0).round().clamp(-8, 7)
        steps = _nearest_steps(groups, scale, zero)
        # The scale that suits these codes best, by least squares.
        overlap = (steps * groups).sum(2, keepdim=True)
        fitted = (overlap / steps.square().sum(2, keepdim=True)).nan_to_num(0)
        grids.append((fitted, zero, -fitted * overlap))
    return grids


def _nearest_steps(groups: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """Each weight in multiples of its scale, as far as the 16 codes reach from the zero."""
    return (groups / scale).nan_to_num_(0).round_().clamp_(-8 - zero, 7 - zero)


INT8_ROWS = Format(_int8, 1)
INT8_GROUPS = Format(partial(_int8, group_size=INT8_GROUP), 1 + 4 / INT8_GROUP)
NF4 = Format(_nf4, 0.5 + 4 / _NF4_GROUP)
INT4 = Format(_int4, 0.5 + 5 / _INT4_GROUP)
