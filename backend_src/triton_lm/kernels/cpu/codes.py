"""A GroupedMatrix in the layout of codes.h."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ..reference.grouped import Code, GroupedMatrix
from ..reference.matrix import Matrix
from .library import RUN, Kind, address
from .panels import Panels, row_slices
from .product import KernelMatrix, MatrixStruct, longest_runs

_SPAN = 16  # as in codes.h
_INTERLEAVED = 4  # outputs; see the top of codes.h
# The most for a run's length, and for a factor: below the end of int16 by more than rounding adds.
_LARGEST = 32000
# The int16 number that the kernel makes of a code, over the number that the code stands for.
_GAINS = {
    Code.INT4: 4096,
    Code.NF4: 32767,
    Code.FP4: 4096,
    Code.BNB_FP4: 2048,
    Code.INT8: 256,
    Code.FP8: 64,
}
_SMALL_FP8 = 32  # a group whose numbers are all below this would waste four bits of int16


def has_kernel(plain: GroupedMatrix) -> bool:
    return plain.code in _GAINS and (plain.group % _SPAN == 0 or plain.group == plain.columns)


class CodedMatrix(KernelMatrix):
    """The codes keep their width. Scales become int16 factors, under one float for each row."""

    def __init__(self, plain: GroupedMatrix) -> None:
        super().__init__(plain.outputs, plain.inputs)
        plain = _with_large_fp8(plain)
        self.code = plain.code
        self._columns = plain.columns
        self._group = plain.group
        padded = -(-plain.columns // RUN) * RUN
        # The kernel finds a column's factor by a shift, so a span is a power of two.
        is_one_group = plain.group == plain.columns
        span = 1 << padded.bit_length() if is_one_group else plain.group & -plain.group
        self._spans = -(-padded // span)
        self._spans_per_group = max(1, plain.group // span)

        longest, is_zero = _measure(plain)
        # Any scale suits a group of zeros. A large one would leave few bits for its neighbours'.
        scales = plain.scales.float().masked_fill(is_zero, 0)
        if plain.row_scales is not None:
            scales = scales * plain.row_scales[:, None]
        factors = scales * (32768 / _GAINS[self.code])
        # [outputs, 1]: the weight that 1 stands for in int16.
        units = torch.maximum(longest, factors.abs().amax(1, True)) / _LARGEST
        self._units = Panels(self.outputs, 1, torch.float32).fill(units.__getitem__)
        self.kind = _kind(self.code, has_zeros=plain.zeros is not None)
        by_group = [factors / units]
        if self.kind in (Kind.INT4_ZEROS, Kind.INT8_ZEROS):
            zeros = 0 if plain.zeros is None else plain.zeros
            by_group.append(zeros * scales / -units)
        # [outputs, spans, 1 or 2]: the factor, and the offset if the kind has one.
        by_span = torch.stack(by_group, 2).round().repeat_interleave(self._spans_per_group, 1)
        count = self._spans * len(by_group)
        self._factors = Panels(self.outputs, count, torch.int16, interleaved=_INTERLEAVED)
        self._factors.fill(by_span.flatten(1).__getitem__)

        width = padded * self.code.bits // 8
        self._codes = Panels(self.outputs, width, torch.uint8, True, _INTERLEAVED)
        stored = plain.codes.flatten(1)
        self._codes.fill(
            lambda rows: _swap_form(self.code, pad(stored[rows], (0, width - stored.shape[1])))
        )

        # As buffers, they count in the model's memory footprint.
        self.panels = nn.Buffer(self._codes.memory)
        self.units = nn.Buffer(self._units.memory)
        self.factors = nn.Buffer(self._factors.memory)
        self.order = None if plain.order is None else nn.Buffer(plain.order.int().contiguous())
        self._table = _table(self.code)
        self.struct = MatrixStruct(
            kind=self.kind,
            inputs=self.inputs,
            outputs=self.outputs,
            steps=padded // 2,
            groups=1,
            weights=address(self.panels),
            scales=address(self.units),
            columns=self.inputs if self.order is None else plain.columns,
            order=address(self.order),
            span_bits=span.bit_length() - 1,
            spans=self._spans,
            factors=address(self.factors),
            table=address(self._table),
        )

    def unpack(self) -> Matrix:
        ids = torch.arange(self.outputs)
        groups = self._columns // self._group
        by_span = self._factors.read(ids).unflatten(1, (self._spans, -1)).float()
        factors, *offsets = by_span[:, :: self._spans_per_group][:, :groups].unbind(2)
        scales = factors * (_GAINS[self.code] / 32768)
        zeros = None
        if offsets:
            zeros = (offsets[0] / -scales).nan_to_num(0, 0, 0).round()
            zeros = zeros.clamp(-128, 127).to(torch.int8)
        codes = _swap_form(self.code, self._codes.read(ids))
        codes = codes[:, : self._columns * self.code.bits // 8].unflatten(1, (groups, -1))
        units = self._units.read(ids)[:, 0]
        return GroupedMatrix(self.code, codes, scales, self.inputs, zeros, units, self.order)


def _with_large_fp8(plain: GroupedMatrix) -> GroupedMatrix:
    """The same weights, where a group of small numbers has taken a power of two from its scale.

    One outlier in a tensor that has a single scale leaves all its other numbers small.
    """
    if plain.code is not Code.FP8:
        return plain
    numbers = plain.code.numbers
    peaks = numbers[(plain.codes & 127).amax(2).int()]  # [outputs, groups]
    is_small = (peaks > 0) & (peaks < _SMALL_FP8)
    if not is_small.any():
        return plain
    largest = torch.finfo(torch.float8_e4m3fn).max
    powers = torch.where(is_small, (largest / peaks).log2().floor().exp2(), 1)
    codes = torch.empty_like(plain.codes)
    for rows in row_slices(plain.outputs, plain.columns):
        larger = numbers[plain.codes[rows].int()] * powers[rows, :, None]
        codes[rows] = larger.to(torch.float8_e4m3fn).view(torch.uint8)
    scales = plain.scales / powers
    return GroupedMatrix(Code.FP8, codes, scales, plain.inputs, None, plain.row_scales, plain.order)


def _measure(plain: GroupedMatrix) -> tuple[Tensor, Tensor]:
    """Each row's longest run, and which groups are all zeros. A run's columns are neighbours."""
    by_column = GroupedMatrix(plain.code, inputs=plain.columns, **dict(plain.named_parameters()))
    longest = []
    is_zero = []
    for rows in row_slices(plain.outputs, plain.columns):
        weights = by_column.dense(torch.float32, rows)
        longest.append(longest_runs(weights))
        is_zero.append(weights.abs_().unflatten(1, (-1, plain.group)).amax(2) == 0)
    return torch.cat(longest), torch.cat(is_zero)


def _swap_form(code: Code, data: Tensor) -> Tensor:
    """Turns bytes [rows, n] as GroupedMatrix has them into the kernel's, and back.

    Two bytes hold the columns (0, 1) and (2, 3) there. The kernel wants (0, 2) and (1, 3), so
    that the low nibbles are one step and the high ones the next. It wants INT4 signed.
    """
    if code.bits == 8:
        return data
    words = data.contiguous().view(torch.int16)
    words = words & ~0x0FF0 | words >> 4 & 0x00F0 | words << 4 & 0x0F00
    swapped = words.view(torch.uint8)
    return swapped ^ 0x88 if code is Code.INT4 else swapped


def _kind(code: Code, has_zeros: bool) -> Kind:
    if code is Code.INT4:
        return Kind.INT4_ZEROS if has_zeros else Kind.TABLE4
    return {Code.INT8: Kind.INT8_ZEROS, Code.FP8: Kind.FP8}.get(code, Kind.TABLE4)


def _table(code: Code) -> Tensor:
    """uint8 [2, 64], as `table` in tile.h."""
    if code is Code.FP8:  # by exponent. That of a subnormal is the same as 1
        numbers = -(2 ** torch.arange(16).clamp(min=1))
    else:
        numbers = (code.numbers[:16] * _GAINS[code]).round()
    if code is Code.INT4:  # its codes are signed here
        numbers = numbers.roll(8)
    return numbers.short().view(torch.uint8).view(16, 2).T.repeat(1, 4)
