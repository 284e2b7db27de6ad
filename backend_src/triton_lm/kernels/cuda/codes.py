"""How a GPU holds grouped codes, and how a kernel turns them into 16-bit floats.

An H100 reads 4-bit weights so fast that it has under five instructions for each. So every
instruction works on a *pair* of neighbouring columns, one in each half of a 32-bit *word*. A tensor
core deals a row's columns to four threads in turn, a *run* to each. Each word holds the runs of
one thread, so no code has to change threads.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from torch.nn.functional import pad

from ..reference.grouped import Code, GroupedMatrix, pack_nibbles, unpack_nibbles
from ..reference.matrix import frozen
from .launch import Gpu, gpu_of

WIDEST_SPAN = 128  # a row is padded to a multiple of this many columns
_PACKED_AT_ONCE = 1 << 26  # weights; each takes about 3 bytes meanwhile
_LOOKED_UP = (Code.NF4, Code.BNB_FP4)  # their numbers follow no rule
_EXPONENT_BITS = {Code.FP4: 2, Code.FP8: 4, Code.FP8_E5M2: 5, torch.float16: 5, torch.bfloat16: 8}


class Form(NamedTuple):
    """What a kernel is compiled for."""

    code: str
    bits: int
    has_zeros: bool
    span: int  # the columns that share a word of `factors`
    run: int  # as the compiler lays out this GPU's products. Another would be right, but slow
    base: int  # for integers: the bits of the float whose last bit counts 1, such as fp16's 1024
    shift: int  # for floats: how many more exponent bits the activations have
    gain: float  # for floats: how much too small that leaves them. The scales make up for it


def _form(code: Code, has_zeros: bool, span: int, dtype: torch.dtype, gpu: Gpu) -> Form:
    run = 2 if gpu.capability == 90 else 4
    base = torch.tensor(1 / torch.finfo(dtype).eps, dtype=dtype).view(torch.int16)
    wide = _EXPONENT_BITS[dtype]
    narrow = _EXPONENT_BITS.get(code, wide)
    gain = 2.0 ** (2 ** (wide - 1) - 2 ** (narrow - 1))
    name = "table" if code in _LOOKED_UP else code.value
    return Form(name, code.bits, has_zeros, span, run, int(base), wide - narrow, gain)


def _word_order(form: Form, device: torch.device) -> Tensor:
    """For each place in four words, from the lowest bits up, the column whose code lies there."""
    columns = torch.arange(128 // form.bits, device=device).view(-1, 4, form.run)
    pairs = columns.transpose(0, 1).reshape(4, -1, 2)  # [word, pair, half]
    # A table takes four neighbouring codes, and gives two pairs.
    return (pairs if form.code == "table" else pairs.mT).flatten()


class PackedCodes(nn.Module):
    """The rows of one matrix, or of several of one shape and code, one after another.

    words:      int32 [rows, words in a row]
    factors:    int32 [spans, rows], each two 16-bit floats: a span's scale and its zero, or without
                zeros the scales of its two halves. None where `row_scales` says it all.
    row_scales: fp32 [rows]. They take the scales' magnitude, which fp16 might not hold.
    order:      int32 [matrices, columns], as in GroupedMatrix
    table:      int32 [4 + 4], or None: the low bytes of the 16 numbers, and then the high ones
    """

    def __init__(self, matrices: Sequence[GroupedMatrix], dtype: torch.dtype) -> None:
        super().__init__()
        first = matrices[0]
        device = first.codes.device
        self.code = first.code
        self.dtype = dtype
        self.count = len(matrices)
        self.outputs = first.outputs
        self.inputs = first.inputs
        self.columns = math.ceil(first.columns / WIDEST_SPAN) * WIDEST_SPAN
        has_zeros = any(matrix.zeros is not None for matrix in matrices)
        is_grouped = first.group < first.columns
        self.group = math.gcd(first.group, WIDEST_SPAN) if is_grouped else WIDEST_SPAN
        span = self.group if has_zeros else min(2 * self.group, WIDEST_SPAN)
        self.form = _form(self.code, has_zeros, span, dtype, gpu_of(device))

        self.words = frozen(self._all_words(matrices))
        magnitudes = [matrix.scales[:, 0].float() for matrix in matrices]
        self.factors = None
        if is_grouped or has_zeros:
            magnitudes = [_power_of_two_above(matrix.scales) for matrix in matrices]
            self.factors = frozen(torch.cat([*map(self._factors, matrices, magnitudes)], 1))
        self.row_scales = frozen(torch.cat([*map(_times_row_scales, matrices, magnitudes)]))
        has_order = any(matrix.order is not None for matrix in matrices)
        self.order = nn.Buffer(torch.stack([*map(self._order, matrices)])) if has_order else None
        has_table = self.code in _LOOKED_UP
        self.table = nn.Buffer(_table(self.code, dtype).to(device)) if has_table else None

    def unpack(self) -> list[GroupedMatrix]:
        """The same weights, but for the rounding of their scales to `dtype`."""
        return [self._unpack(index) for index in range(self.count)]

    def _all_words(self, matrices: Sequence[GroupedMatrix]) -> Tensor:
        """Filled part by part, since the card may have room for little more than the result."""
        shape = self.count, self.outputs, self.columns * self.code.bits // 32
        words = matrices[0].codes.new_empty(shape, dtype=torch.int32)
        order = _word_order(self.form, words.device)
        height = max(1, _PACKED_AT_ONCE // self.columns)
        for index, matrix in enumerate(matrices):
            for start in range(0, self.outputs, height):
                rows = slice(start, start + height)
                words[index, rows] = self._words(matrix.codes[rows].flatten(1), order)
        return words.flatten(0, 1)

    def _words(self, data: Tensor, order: Tensor) -> Tensor:
        codes = unpack_nibbles(data) if self.code.bits == 4 else data
        codes = pad(codes, (0, self.columns - codes.shape[1]))
        return self._permuted(codes, order).view(torch.int32)

    def _permuted(self, codes: Tensor, order: Tensor) -> Tensor:
        """Takes a byte for each code, and gives the bytes that hold them."""
        codes = codes.unflatten(1, (-1, len(order)))[..., order].flatten(1)
        return (pack_nibbles(codes) if self.code.bits == 4 else codes).contiguous()

    def _factors(self, matrix: GroupedMatrix, magnitudes: Tensor) -> Tensor:
        starts = torch.arange(0, self.columns, self.form.span, device=magnitudes.device)

        def at(values: Tensor, columns: Tensor) -> Tensor:
            return values[:, columns.clamp(max=matrix.columns - 1) // matrix.group]

        scales = matrix.scales / magnitudes[:, None] * self.form.gain
        if self.form.has_zeros:
            zeros = torch.zeros_like(scales) if matrix.zeros is None else matrix.zeros.float()
            second = at(zeros, starts) + self._zero_offset()
        else:
            second = at(scales, starts + self.form.span // 2)
        halves = torch.stack([at(scales, starts).T, second.T], -1).to(self.dtype)
        return halves.contiguous().view(torch.int32)[..., 0]

    def _zero_offset(self) -> float:
        """What `_numbers` leaves to be subtracted with the zero."""
        return 1 / torch.finfo(self.dtype).eps + 8 if self.code is Code.INT4 else 0

    def _order(self, matrix: GroupedMatrix) -> Tensor:
        order: Tensor | None = matrix.order
        if order is None:
            order = torch.arange(self.inputs, dtype=torch.int32, device=matrix.codes.device)
        return pad(order, (0, self.columns - len(order)), value=self.inputs)

    def _unpack(self, index: int) -> GroupedMatrix:
        rows = slice(index * self.outputs, (index + 1) * self.outputs)
        codes = self.words[rows].view(torch.uint8)
        codes = unpack_nibbles(codes) if self.code.bits == 4 else codes
        codes = self._permuted(codes, _word_order(self.form, codes.device).argsort())
        row_scales = self.row_scales[rows]
        scales = torch.ones_like(row_scales)[:, None]
        zeros = None
        if self.factors is not None:
            halves = self.factors[:, rows].T.flatten().view(self.dtype).view(self.outputs, -1)
            scales = halves.float() / self.form.gain
            if self.form.has_zeros:
                scales = scales[:, 0::2].contiguous()
                zeros = (halves[:, 1::2] - self._zero_offset()).to(torch.int8)
        codes = codes.view(*scales.shape, -1)
        order = None if self.order is None else self.order[index]
        return GroupedMatrix(self.code, codes, scales, self.inputs, zeros, row_scales, order)


def _table(code: Code, dtype: torch.dtype) -> Tensor:
    return code.numbers.to(dtype).view(torch.uint8).view(16, 2).T.flatten().view(torch.int32)


def _power_of_two_above(scales: Tensor) -> Tensor:
    """[rows]. Dividing by it rounds nothing."""
    largest = scales.float().abs().amax(1).clamp(min=1e-30)
    return largest / largest.frexp().mantissa


def _times_row_scales(matrix: GroupedMatrix, magnitudes: Tensor) -> Tensor:
    return magnitudes if matrix.row_scales is None else magnitudes * matrix.row_scales


@triton.jit
def load_weights(
    words: tl.tensor, factors: tl.tensor, table: tl.tensor, rows: tl.tensor, start: tl.tensor,
    num_rows: tl.tensor, num_columns: tl.tensor,
    FORM: tl.constexpr, COLUMNS: tl.constexpr, DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[rows, COLUMNS] from column `start` on, without their row scales. `rows` is [rows, 1].

    Between the loads and the result there must be no `arange` and no scalar. With one, the compiler
    decodes in another layout, and sends every float through shared memory.
    """
    PER_WORD: tl.constexpr = 32 // FORM.bits
    row_size = tl.multiple_of(num_columns // PER_WORD, 16)
    at = tl.multiple_of(start // PER_WORD, 8) + tl.arange(0, COLUMNS // PER_WORD)[None, :]
    tile = tl.load(words + rows * row_size + at, at < row_size, other=0)
    weights = _numbers(tile.to(tl.uint32), table, FORM, DTYPE)
    if factors is not None:
        SPANS: tl.constexpr = COLUMNS // FORM.span
        spans = start // FORM.span + tl.arange(0, SPANS)[None, :]
        both = tl.load(factors + spans * num_rows + rows, spans * FORM.span < num_columns, other=0)
        if FORM.has_zeros:
            weights -= _stretch(_low(both >> 16, DTYPE), COLUMNS)
            scales = _low(both, DTYPE)
        else:
            scales = tl.reshape(_halves(both, DTYPE), [rows.shape[0], 2 * SPANS])
        weights *= _stretch(scales, COLUMNS)
    elif FORM.gain != 1:
        weights *= tl.full([], FORM.gain, tl.float32).to(DTYPE)
    return weights


@triton.jit
def _numbers(
    words: tl.tensor, table: tl.tensor, FORM: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """What the codes stand for. Conversions are slow, so each float is built from its bits."""
    BOTH: tl.constexpr = 0x10001  # times this, a constant is in both halves of a word
    BASE: tl.constexpr = FORM.base * BOTH
    if FORM.code == "table":
        numbers = _halves(_look_up(words, table), DTYPE)
    elif FORM.code == "int4":
        codes = tl.join(words, words >> 8)
        numbers = _halves(_and_or(tl.join(codes, codes >> 4), 15 * BOTH, BASE), DTYPE)
        if not FORM.has_zeros:
            numbers -= _low(tl.full([], FORM.base + 8, tl.uint32), DTYPE)
    elif FORM.code == "int8":  # the low seven bits, minus the top one: bf16 has no room for eight
        codes = tl.join(words, words >> 8)
        numbers = _halves(_and_or(codes, 127 * BOTH, BASE), DTYPE)
        numbers -= _halves(_and_or(codes, 128 * BOTH, BASE), DTYPE)
    else:  # a float's sign stays on top, and the rest moves down to where the wider one has it
        codes = tl.join(words << 8, words)
        if FORM.bits == 4:
            codes = tl.join(codes << 4, codes)
        MAGNITUDE: tl.constexpr = (0x8000 - (0x10000 >> FORM.bits) >> FORM.shift) * BOTH
        numbers = _halves(_and_or(codes >> FORM.shift, MAGNITUDE, codes & 0x8000 * BOTH), DTYPE)
    ROWS: tl.constexpr = words.shape[0]
    RUNS: tl.constexpr = 32 // FORM.bits // FORM.run  # in a word
    numbers = tl.reshape(numbers, [ROWS, words.shape[1] // 4, 4, RUNS, FORM.run])
    return tl.reshape(tl.permute(numbers, 0, 1, 3, 2, 4), [ROWS, words.shape[1] * 32 // FORM.bits])


@triton.jit
def _look_up(words: tl.tensor, table: tl.tensor) -> tl.tensor:
    """Each word's four pairs, from a table that stays in registers."""
    places = words & 0x77777777
    sides = _and_or(words >> 1, 0x44444444, 0x32103210)  # among the first eight codes, or the last
    places = tl.join(places, places >> 16)
    sides = tl.join(sides, sides >> 16)
    table += tl.zeros([1, 1, 1], tl.int32)
    low = _pick(_pick_from(table, places), _pick_from(table + 2, places), sides)
    high = _pick(_pick_from(table + 4, places), _pick_from(table + 6, places), sides)
    return tl.join(_pick(low, high, 0x5140), _pick(low, high, 0x7362))


@triton.jit
def _pick_from(table: tl.tensor, places: tl.tensor) -> tl.tensor:
    return _pick(tl.load(table), tl.load(table + 1), places)


@triton.jit
def _pick(first: tl.tensor, second: tl.tensor, places: tl.tensor) -> tl.tensor:
    """Four of the two words' eight bytes, which the four low nibbles of `places` name."""
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [first, second, places], tl.uint32, True, 1
    )


@triton.jit
def _and_or(bits: tl.tensor, mask: tl.tensor, more: tl.tensor) -> tl.tensor:
    """bits & mask | more, for which the compiler would take two instructions."""
    return tl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", [bits, mask, more], tl.uint32, True, 1
    )


@triton.jit
def _halves(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """[..., 2]. Written with shifts, this would cost three instructions, and so it costs none."""
    low, high = tl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [words], (tl.uint16, tl.uint16), True, 1
    )
    return tl.join(low, high).to(DTYPE, bitcast=True)


@triton.jit
def _low(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return words.to(tl.uint16).to(DTYPE, bitcast=True)


@triton.jit
def _stretch(x: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """[rows, n] -> [rows, COLUMNS], by repeating each."""
    repeated = tl.broadcast_to(x[:, :, None], [x.shape[0], x.shape[1], COLUMNS // x.shape[1]])
    return tl.reshape(repeated, [x.shape[0], COLUMNS])
