"""Multiplies 16-bit activations by int8 weights, and reads each weight as one byte."""

import math
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from ..reference.matrix import INT8_GROUP, Int8Matrix, Matrix
from .launch import Gpu, gpu_of, launch, wait_for_inputs
from .matvec import matvec
from .tiles import (
    MOST_TOKENS,
    Tiles,
    count_splits,
    most_tokens,
    multiply_on_cublas,
    store_split_sum,
)

VARIANT_TOKENS = (1, 9, 17, 33, 65, 129, MOST_TOKENS + 1)  # between them, these use every variant


@triton.jit
def _widen(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The conversion instruction is slower than memory, so fp16 values are built from their bits.

    0x6400 + n is the fp16 number 1024 + n, and flipping a code's top bit adds 128 to it.
    """
    if tl.float16 == DTYPE:
        wide = ((codes.to(tl.int16) & 0xFF) ^ 0x6480).to(tl.float16, bitcast=True) - (1024.0 + 128)
    else:
        wide = codes.to(DTYPE)
    return wide


@triton.jit(do_not_specialize=["bias", "has_bias", "num_tokens"])
def int8_matmul(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, bias: tl.tensor, y: tl.tensor,
    partial_sums: tl.tensor, arrivals: tl.tensor,
    has_bias: tl.tensor, num_tokens: tl.tensor, num_outputs: tl.tensor, num_inputs: tl.tensor,
    row_size: tl.tensor, GROUP: tl.constexpr, TOKENS: tl.constexpr, OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program sums an [OUTPUTS, TOKENS] tile over its split of the inputs.

    The weights are the left operand, which tensor cores can take from registers. GROUP is the
    number of inputs that share a scale, or 0 for a whole row.
    """
    wait_for_inputs(PDL)
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[None, :]
    outputs = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    split, inputs = tl.program_id(2), tl.arange(0, INPUTS)
    rows = tl.minimum(outputs, num_outputs - 1).to(tl.int64)  # beyond the end, repeat the last
    codes_at, x_at = codes + rows * row_size + inputs[None, :], x + tokens * num_inputs
    share = tl.cdiv(num_inputs, INPUTS * SPLITS) * INPUTS
    total = tl.zeros([OUTPUTS, TOKENS], tl.float32)
    for start in range(split * share, tl.minimum(num_inputs, (split + 1) * share), INPUTS):
        inside = start + inputs < num_inputs
        weights = _widen(tl.load(codes_at + start, mask=inside[None, :]), x.dtype.element_ty)
        if GROUP:
            groups = start // GROUP + tl.arange(0, INPUTS // GROUP)[None, :]
            num_groups = row_size // GROUP
            scale = tl.load(scales + rows * num_groups + groups, groups < num_groups, other=0.0)
            spread = tl.broadcast_to(scale[:, :, None], [OUTPUTS, INPUTS // GROUP, GROUP])
            weights *= tl.reshape(spread, [OUTPUTS, INPUTS]).to(weights.dtype)
        x_mask = inside[:, None] & (tokens < num_tokens)
        total = tl.dot(weights, tl.load(x_at + (start + inputs)[:, None], x_mask, other=0.0), total)
    if not GROUP:
        total *= tl.load(scales + rows)
    total += tl.load(bias + rows, mask=(has_bias != 0) & (split == 0), other=0.0)

    at, live = tokens * num_outputs + outputs, (tokens < num_tokens) & (outputs < num_outputs)
    if SPLITS == 1:
        tl.store(y + at, total, mask=live)
    else:
        size = num_tokens * num_outputs
        store_split_sum(total, y, at, live, size, partial_sums, arrivals, SPLITS, SPLITS)


@triton.jit
def dequantize(
    codes: tl.tensor, scales: tl.tensor, values: tl.tensor, row_size: tl.tensor,
    GROUP: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes TILE weights of one row, and a thread takes 8 adjacent ones."""
    wait_for_inputs(PDL)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    at, live = row * row_size + tl.max_contiguous(columns, 8), columns < row_size
    scale = tl.load(scales + at // GROUP, mask=live) if GROUP else tl.load(scales + row)
    exact = _widen(tl.load(codes + at, mask=live), tl.float16).to(tl.float32)
    tl.store(values + at, exact * scale, mask=live)


def tiles_for(gpu: Gpu, num_tokens: int, num_outputs: int, grouped: bool) -> Tiles:
    """Tuned on an H100. Other GPUs get the nearest tiles that fit their shared memory."""
    tokens = max(16, min(128, triton.next_power_of_2(num_tokens)))
    if not gpu.dot_uses_tensor_cores:  # a larger tile would spill registers to memory
        return Tiles(16, 32, 64, 4, 1, 3)
    if tokens == 16:
        return Tiles(16, 32, 256, 2, 4, 4)
    if tokens < 128:
        return Tiles(tokens, 64, 128, 4, 4, 2)
    fills_gpu = num_outputs >= 128 * gpu.multiprocessors
    if num_tokens > 128 and fills_gpu and gpu.has_large_shared_memory and not grouped:
        return Tiles(256, 128, 64, 8, 4, 1)
    return Tiles(128, 64, 128, 4, 3, 1)


class FusedInt8Matrix(Int8Matrix):
    """The same codes and scales, multiplied by the kernel."""

    def __init__(self, plain: Int8Matrix) -> None:
        super().__init__(plain.codes, plain.scales, plain.inputs)
        self._group = INT8_GROUP if plain.scales.shape[1] > 1 else 0
        self._row_size = plain.codes[0].numel()
        # For each tile of the result, how many splits have finished. Zero between launches.
        num_tiles = max(math.prod(self._tiling(n)[1]) for n in (*VARIANT_TOKENS, MOST_TOKENS))
        self.arrivals = nn.Buffer(plain.codes.new_zeros(num_tiles, dtype=torch.int32))

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        num_tokens = x.numel() // self.inputs
        if num_tokens == 1:
            return matvec(x, self.codes, bias, self.scales, self._group)
        gpu = gpu_of(x.device)
        if num_tokens > most_tokens(gpu):
            return multiply_on_cublas(x, partial(self._dequantize, x.dtype), self.outputs, bias)
        tiles, grid = self._tiling(num_tokens)
        splits = count_splits(gpu, tiles, grid[1], self.inputs)
        y = x.new_empty((*x.shape[:-1], self.outputs))
        partial_sums = x.new_empty(splits * y.numel() if splits > 1 else 1, dtype=torch.float32)
        launch(
            *(int8_matmul, (*grid, splits), x.contiguous(), self.codes, self.scales),
            *(y if bias is None else bias, y, partial_sums, self.arrivals, int(bias is not None)),
            *(num_tokens, self.outputs, self.inputs, self._row_size),
            GROUP=self._group,
            TOKENS=tiles.tokens,
            OUTPUTS=tiles.outputs,
            INPUTS=tiles.inputs,
            SPLITS=splits,
            num_warps=tiles.num_warps,
            num_stages=tiles.num_stages,
        )
        return y

    def _tiling(self, num_tokens: int) -> tuple[Tiles, tuple[int, int]]:
        """The tiles, and how many of them cover the tokens and the outputs."""
        tiles = tiles_for(gpu_of(self.codes.device), num_tokens, self.outputs, bool(self._group))
        grid = triton.cdiv(num_tokens, tiles.tokens), triton.cdiv(self.outputs, tiles.outputs)
        return tiles, grid

    def _dequantize(self, dtype: torch.dtype, rows: slice) -> Tensor:
        codes = self.codes[rows]
        values = codes.new_empty((len(codes), self._row_size), dtype=dtype)
        tile = 2048
        launch(
            *(dequantize, (len(codes), triton.cdiv(self._row_size, tile))),
            *(codes, self.scales[rows], values, self._row_size),
            GROUP=self._group,
            TILE=tile,
        )
        return values[:, : self.inputs]

    def unpack(self) -> Matrix:
        return Int8Matrix(self.codes, self.scales, self.inputs)
