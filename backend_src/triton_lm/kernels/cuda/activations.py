"""Prepares activations for a product of packed codes. Each token is treated by itself."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .codes import PackedCodes
from .launch import launch, wait_for_inputs

_TILE = 1024


@triton.jit(do_not_specialize=["choices", "repeats", "last_expert"])
def reorder_kernel(
    x: tl.tensor, order: tl.tensor, choices: tl.tensor, y: tl.tensor, repeats: tl.tensor,
    last_expert: tl.tensor, num_inputs: tl.tensor, num_columns: tl.tensor,
    TILE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    if choices is not None:
        order += tl.minimum(tl.load(choices + row), last_expert) * num_columns
    inputs = tl.load(order + columns, columns < num_columns, other=num_inputs)
    values = tl.load(x + row // repeats * num_inputs + inputs, inputs < num_inputs, other=0.0)
    tl.store(y + row * num_columns + columns, values, columns < num_columns)


def reorder(x: Tensor, codes: PackedCodes, choices: Tensor | None) -> Tensor:
    """[tokens, inputs] -> [tokens, columns]. Experts differ in order, so a choice gets a row."""
    y = x.new_empty((len(x if choices is None else choices), codes.columns))
    launch(
        *(reorder_kernel, (len(y), triton.cdiv(codes.columns, _TILE)), x, codes.order, choices, y),
        *(len(y) // len(x), codes.count - 1, codes.inputs, codes.columns),
        TILE=_TILE,
    )
    return y


@triton.jit
def round_to_fp8_kernel(
    x: tl.tensor, y: tl.tensor, scales: tl.tensor, num_inputs: tl.tensor, num_columns: tl.tensor,
    RUN: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, TILE)
    values = tl.load(x + token * num_inputs + columns, columns < num_inputs, other=0.0)
    scale = tl.maximum(tl.max(tl.abs(values)).to(tl.float32), 1e-30) / 448  # E4M3's largest
    rounded = (values * (1 / scale)).to(tl.float8e4nv)
    # Into the order of the weights' bytes: [run, word, pair, half] -> [word, half, run, pair].
    rounded = tl.permute(tl.reshape(rounded, [TILE // 16, 4 // RUN, 4, RUN // 2, 2]), 0, 2, 4, 1, 3)
    tl.store(y + token * num_columns + columns, tl.reshape(rounded, [TILE]), columns < num_columns)
    tl.store(scales + token, scale)


def round_to_fp8(x: Tensor, codes: PackedCodes) -> tuple[Tensor, Tensor]:
    """FP8 [tokens, columns], and a scale for each token."""
    y = x.new_empty((len(x), codes.columns), dtype=torch.float8_e4m3fn)
    scales = x.new_empty(len(x), dtype=torch.float32)
    tile = triton.next_power_of_2(codes.columns)
    launch(
        *(round_to_fp8_kernel, (len(x),), x, y, scales, x.shape[1], codes.columns),
        RUN=codes.form.run,
        TILE=tile,
        num_warps=max(4, min(32, tile // 1024)),
    )
    return y, scales
