"""Multiplies by packed codes of any format: those of one matrix, or of a mixture's experts."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from ..reference.grouped import Code, GroupedMatrix
from ..reference.matrix import ALL_ROWS, Matrix
from ..reference.stack import Routes
from .activations import reorder, round_to_fp8
from .codes import WIDEST_SPAN, PackedCodes, load_weights
from .launch import Gpu, gpu_of, launch, wait_for_inputs
from .tiles import (
    MOST_SPLITS,
    Tiles,
    count_splits,
    most_tokens,
    multiply_on_cublas,
    store_split_sum,
)

# Up to this many tokens, reading FP8 weights takes an H100 about as long as 16-bit arithmetic.
MOST_TOKENS_WITHOUT_FP8 = 128


@triton.jit(do_not_specialize=["bias", "has_bias", "num_tokens", "repeats"])
def grouped_matmul(
    x: tl.tensor, token_scales: tl.tensor, words: tl.tensor, factors: tl.tensor, table: tl.tensor,
    row_scales: tl.tensor, bias: tl.tensor, y: tl.tensor, experts: tl.tensor, members: tl.tensor,
    partial_sums: tl.tensor, arrivals: tl.tensor, has_bias: tl.tensor, num_tokens: tl.tensor,
    repeats: tl.tensor, num_outputs: tl.tensor, num_inputs: tl.tensor, num_rows: tl.tensor,
    num_columns: tl.tensor, FORM: tl.constexpr, TOKENS: tl.constexpr, OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr, MOST_SPLITS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program sums an [OUTPUTS, TOKENS] tile over its split of the inputs.

    The weights are the left operand, which tensor cores can take from registers. With `experts`,
    a tile has one expert and these `members`, as in Routes, and `repeats` of them share a row of x.
    With `token_scales`, x is in FP8.
    """
    DTYPE: tl.constexpr = y.dtype.element_ty
    outputs = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    rows = tl.minimum(outputs, num_outputs - 1).to(tl.int64)  # beyond the end, repeat the last
    tokens = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[None, :]
    splits = tl.num_programs(2)
    steps = tl.cdiv(num_inputs, INPUTS)
    first_step = steps * tl.program_id(2) // splits
    if PDL and experts is None and TOKENS <= 16:
        _prefetch(words, rows, first_step * INPUTS, num_columns, FORM)
    wait_for_inputs(PDL)
    sources = tokens
    if experts is not None:
        expert = tl.load(experts + tl.program_id(0))
        if expert * num_outputs >= num_rows:
            return
        rows += expert * num_outputs
        members = tl.load(members + tokens)
        tokens = members.to(tl.int64)
        sources = (members // repeats).to(tl.int64)

    total = tl.zeros([OUTPUTS, INPUTS if TOKENS == 1 else TOKENS], tl.float32)
    for step in range(first_step, steps * (tl.program_id(2) + 1) // splits):
        start = step * INPUTS
        inputs = start + tl.arange(0, INPUTS)[:, None]
        inside = (inputs < num_inputs) & (tokens < num_tokens)
        values = tl.load(x + sources * num_inputs + inputs, inside, other=0.0)
        if token_scales is None:
            weights = load_weights(
                words, factors, table, rows, start, num_rows, num_columns, FORM, INPUTS, DTYPE
            )
            if TOKENS == 1:
                total += weights.to(tl.float32) * tl.trans(values).to(tl.float32)
            else:
                total = tl.dot(weights, values, total)
        else:
            codes = words.to(x.dtype) + rows * num_columns
            weights = tl.load(codes + start + tl.arange(0, INPUTS)[None, :])
            if factors is None:
                total = tl.dot(weights, values, total)
            else:  # a step is one span, whose halves have the same scale
                scales = tl.load(factors + step * num_rows + rows).to(tl.int16)
                scales = scales.to(DTYPE, bitcast=True).to(tl.float32) * (1 / FORM.gain)
                total += tl.dot(weights, values) * scales
    if TOKENS == 1:
        total = tl.sum(total, 1, keep_dims=True)
    total *= tl.load(row_scales + rows)
    if token_scales is not None:
        total *= tl.load(token_scales + sources, tokens < num_tokens, other=0.0)
    total += tl.load(bias + rows, (has_bias != 0) & (tl.program_id(2) == 0), other=0.0)

    at = tokens * num_outputs + outputs
    live = (tokens < num_tokens) & (outputs < num_outputs)
    if MOST_SPLITS == 1 or splits == 1:
        tl.store(y + at, total, mask=live)
    else:
        size = num_tokens * num_outputs
        store_split_sum(total, y, at, live, size, partial_sums, arrivals, splits, MOST_SPLITS)


@triton.jit
def _prefetch(
    words: tl.tensor, rows: tl.tensor, start: tl.tensor, num_columns: tl.tensor, FORM: tl.constexpr
) -> None:
    """Weights never change, so their first four cache lines need not wait for the inputs."""
    row_size = num_columns * FORM.bits // 32
    lines = tl.minimum(start * FORM.bits // 32 + 32 * tl.arange(0, 4)[None, :], row_size - 1)
    at = words + rows * row_size + lines
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [at], tl.int32, False, 1)


@triton.jit(do_not_specialize=["first_row", "height"])
def decode_rows(
    words: tl.tensor, factors: tl.tensor, table: tl.tensor, row_scales: tl.tensor, y: tl.tensor,
    first_row: tl.tensor, height: tl.tensor, num_rows: tl.tensor, num_columns: tl.tensor,
    FORM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs(PDL)
    places = tl.minimum(tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None], height - 1)
    rows = first_row + places.to(tl.int64)
    start = tl.program_id(0) * COLUMNS
    weights = load_weights(
        words, factors, table, rows, start, num_rows, num_columns, FORM, COLUMNS, y.dtype.element_ty
    )
    columns = start + tl.arange(0, COLUMNS)[None, :]
    values = weights * tl.load(row_scales + rows)
    tl.store(y + places * num_columns + columns, values, columns < num_columns)


def tile_tokens(gpu: Gpu, num_tokens: int) -> int:
    """How many tokens a tile has, where about so many want the same weights."""
    if not gpu.dot_uses_tensor_cores:  # reading the weights again is cheaper than padding
        return 1 if num_tokens <= 8 else 16
    return max(16, min(128, int(triton.next_power_of_2(num_tokens))))


def tiles_for(gpu: Gpu, tokens: int, in_fp8: bool) -> Tiles:
    """Chosen by the compiled code's registers and shared memory. `make gpu-check` times others."""
    if not gpu.dot_uses_tensor_cores:
        return Tiles(1, 8, 512, 4, 1, 4) if tokens == 1 else Tiles(16, 16, 128, 8, 1, 1)
    stages = 4 if gpu.has_large_shared_memory else 3
    if in_fp8:
        return Tiles(tokens, 128, WIDEST_SPAN, 8, stages, 1)
    if tokens == 16:
        return Tiles(16, 64, 128, 4, 5, 4)
    if tokens < 128:
        return Tiles(tokens, 64, 128, 4, 4, 2)
    # On other cards, the further warps would decode the same weights again.
    if gpu.capability >= 90 and gpu.has_large_shared_memory:
        return Tiles(128, 128, 128, 8, stages, 1)
    return Tiles(128, 64, 128, 4, 3, 1)


class Product(nn.Module):
    """Packed codes, and the launches that multiply by them."""

    def __init__(self, codes: PackedCodes) -> None:
        super().__init__()
        self.codes = codes
        self.uses_fp8 = False
        # Only a product with few tiles splits its sums.
        self.arrivals = nn.Buffer(codes.words.new_zeros(4 * self.gpu.multiprocessors))

    @property
    def gpu(self) -> Gpu:
        return gpu_of(self.codes.words.device)

    @property
    def fits_fp8(self) -> bool:
        """Whether the tensor cores take the codes as they are, and a span has just one scale."""
        codes = self.codes
        return codes.code is Code.FP8 and codes.group == WIDEST_SPAN and self.gpu.has_fp8

    def is_in_fp8(self, num_tokens: int) -> bool:
        """Whether so many tokens for the same weights are rounded to FP8."""
        return self.uses_fp8 and num_tokens > MOST_TOKENS_WITHOUT_FP8

    def forward(
        self, x: Tensor, bias: Tensor | None, y: Tensor, tiles: Tiles, in_fp8: bool,
        routes: Routes | None = None,
    ) -> None:  # fmt: skip
        """x is [tokens, inputs]. y is [tokens, outputs], or has a row for each of the choices."""
        if not len(y):  # the output layer, in a step that wants no logits
            return
        codes = self.codes
        x = self._in_order(x, routes)
        x, token_scales = round_to_fp8(x, codes) if in_fp8 else (x, None)
        token_tiles = len(routes.experts) if routes else triton.cdiv(len(y), tiles.tokens)
        grid = token_tiles, triton.cdiv(codes.outputs, tiles.outputs)
        # The last split holds all the parts in its registers.
        most_splits = MOST_SPLITS if tiles.tokens <= 32 else 256 // max(64, tiles.tokens)
        splits = min(most_splits, count_splits(self.gpu, tiles, grid[0] * grid[1], codes.inputs))
        assert splits == 1 or grid[0] * grid[1] <= len(self.arrivals)
        partial_sums = y.new_empty(splits * y.numel() if splits > 1 else 1, dtype=torch.float32)
        launch(
            *(grouped_matmul, (*grid, splits), x, token_scales, codes.words, codes.factors),
            *(codes.table, codes.row_scales, y if bias is None else bias, y),
            *((routes.experts, routes.members) if routes else (None, None)),
            *(partial_sums, self.arrivals, int(bias is not None), len(y), len(y) // len(x)),
            *(codes.outputs, x.shape[1], len(codes.words), codes.columns),
            FORM=codes.form,
            TOKENS=tiles.tokens,
            OUTPUTS=tiles.outputs,
            INPUTS=tiles.inputs,
            MOST_SPLITS=most_splits,
            num_warps=tiles.num_warps,
            num_stages=tiles.num_stages,
        )

    def on_cublas(self, x: Tensor, bias: Tensor | None) -> Tensor:
        x = self._in_order(x, None)
        return multiply_on_cublas(x, partial(self._decode, x.shape[1]), self.codes.outputs, bias)

    @property
    def fits_scaled_mm(self) -> bool:
        """What torch's own FP8 product takes: row scales, bf16 results and aligned rows."""
        codes = self.codes
        return codes.factors is None and codes.dtype == torch.bfloat16 and codes.outputs % 16 == 0

    def on_scaled_mm(self, x: Tensor, bias: Tensor | None) -> Tensor:
        codes = self.codes
        rounded, token_scales = round_to_fp8(self._in_order(x, None), codes)
        weights = codes.words.view(rounded.dtype).T
        scales = token_scales[:, None], codes.row_scales[None, :]
        return torch._scaled_mm(rounded, weights, *scales, bias, None, x.dtype, use_fast_accum=True)

    def _in_order(self, x: Tensor, routes: Routes | None) -> Tensor:
        x = x.contiguous()
        if self.codes.order is None:
            return x
        return reorder(x, self.codes, routes.choices if routes else None)

    def _decode(self, width: int, rows: slice) -> Tensor:
        codes = self.codes
        height = len(codes.words[rows])
        y = codes.words.new_empty((height, codes.columns), dtype=codes.dtype)
        launch(
            *(decode_rows, (triton.cdiv(codes.columns, 512), triton.cdiv(height, 8)), codes.words),
            *(codes.factors, codes.table, codes.row_scales, y, rows.start, height),
            *(len(codes.words), codes.columns),
            FORM=codes.form,
            ROWS=8,
            COLUMNS=512,
        )
        return y[:, :width]


class PackedMatrix(Matrix):
    def __init__(self, plain: GroupedMatrix, dtype: torch.dtype) -> None:
        super().__init__(plain.outputs, plain.inputs)
        self.product = Product(PackedCodes([plain], dtype))

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        product = self.product
        rows = x.reshape(-1, self.inputs)
        in_fp8 = product.is_in_fp8(len(rows))
        if in_fp8 and product.fits_scaled_mm:
            y = product.on_scaled_mm(rows, bias)
        elif not in_fp8 and len(rows) > most_tokens(product.gpu):
            y = product.on_cublas(rows, bias)
        else:
            y = rows.new_empty((len(rows), self.outputs))
            tiles = tiles_for(product.gpu, tile_tokens(product.gpu, len(rows)), in_fp8)
            product.forward(rows, bias, y, tiles, in_fp8)
        return y.view(*x.shape[:-1], self.outputs)

    def dense(self, dtype: torch.dtype, rows: slice = ALL_ROWS) -> Tensor:
        """Empty, and on the GPU: model code may send its activations to a weight's device."""
        return self.product.codes.words.new_empty(0, dtype=dtype)

    def unpack(self) -> Matrix:
        return self.product.codes.unpack()[0]
