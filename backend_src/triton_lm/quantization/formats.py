"""The formats to which a load can round weights. A new one is a function and a `Format` here."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..kernels.reference.grouped import Code, GroupedMatrix, pack_nibbles
from ..kernels.reference.matrix import INT8_GROUP, Int8Matrix, Matrix

# This many weights, to bound the fp32 scratch memory. A CPU's should stay in its cache.
_AT_ONCE = 1 << 21
_AT_ONCE_ON_CPU = 1 << 15
_NF4_GROUP = 64  # as in bitsandbytes
_INT4_GROUP = 32  # 64 saves a tenth of the memory, and predicts clearly worse
# Into how many steps a group's range may be cut. Beyond 15, its extremes are clipped.
_INT4_STEPS = (14.5, 15, 15.5, 16)


class Format(NamedTuple):
    # Takes floats [outputs, inputs], and the dtype of the activations that they will multiply.
    round: Callable[[Tensor, torch.dtype], Matrix]
    bytes_per_weight: float


def _by_groups(
    weight: Tensor, group_size: int, round_groups: Callable[[Tensor], tuple[Tensor, ...]]
) -> list[Tensor]:
    """Joins the results of `round_groups`, which takes some rows as fp32 [rows, groups, size]."""
    outputs, inputs = weight.shape
    height = max(1, (_AT_ONCE_ON_CPU if weight.is_cpu else _AT_ONCE) // inputs)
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
    """Tries several grids on each group, and keeps the one that errs least."""
    step_counts = torch.tensor(_INT4_STEPS, device=weight.device)[:, None, None, None]

    def round_groups(groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        low = groups.amin(2, keepdim=True).clamp(max=0)
        high = groups.amax(2, keepdim=True).clamp(min=0)
        # Each grid is centred on its group's range. These are [grids, rows, groups, 1].
        scales = (high - low) / step_counts
        zeros = (-0.5 - (low + high) / 2 / scales).nan_to_num(0).round().clamp(-8, 7)
        steps = _nearest_int4(groups, scales, zeros).sub_(zeros)

        # Least squares gives the scale that suits a grid's codes best, and what that gains.
        overlaps = (steps * groups).sum(3, keepdim=True)
        scales = overlaps / steps.square_().sum(3, keepdim=True).clamp(min=1)
        best = (scales * overlaps).max(0, keepdim=True).indices

        scale = scales.gather(0, best)[0].to(dtype)
        zero = zeros.gather(0, best)[0]
        codes = _nearest_int4(groups, scale, zero).add_(8).to(torch.uint8)
        return pack_nibbles(codes), scale[..., 0], zero[..., 0].to(torch.int8)

    codes, scales, zeros = _by_groups(weight, _INT4_GROUP, round_groups)
    return GroupedMatrix(Code.INT4, codes, scales, weight.shape[1], zeros)


def _nearest_int4(groups: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    """From -8 to 7, as floats."""
    return (groups / scales).nan_to_num_(0).round_().add_(zeros).clamp_(-8, 7)


INT8_ROWS = Format(_int8, 1)
INT8_GROUPS = Format(partial(_int8, group_size=INT8_GROUP), 1 + 4 / INT8_GROUP)
NF4 = Format(_nf4, 0.5 + 4 / _NF4_GROUP)
INT4 = Format(_int4, 0.5 + 5 / _INT4_GROUP)
