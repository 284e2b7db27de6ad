"""The product for a single token. It only has to stream the weights, which needs no tensor core."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .launch import launch

_MOST_INPUTS = 2048  # in a tile
_TILE_BYTES = 4096  # many small programs keep the most loads in flight


@triton.jit
def _to_float(weights: tl.tensor) -> tl.tensor:
    """The conversion instruction is slower than memory, so int8 values are built from their bits.

    0x4B000000 + n is the fp32 number 2**23 + n, and flipping a code's top bit adds 128 to it.
    """
    if weights.dtype == tl.int8:
        bits = (weights.to(tl.int32) & 0xFF) ^ 0x4B000080
        wide = bits.to(tl.float32, bitcast=True) - (2.0**23 + 128)
    else:
        wide = weights.to(tl.float32)
    return wide


@triton.jit(do_not_specialize=["bias", "has_bias"])
def matvec_kernel(
    x: tl.tensor, weights: tl.tensor, scales: tl.tensor, bias: tl.tensor, y: tl.tensor,
    has_bias: tl.tensor, num_outputs: tl.tensor, NUM_INPUTS: tl.constexpr, ROW_SIZE: tl.constexpr,
    GROUP: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, RUN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program computes OUTPUTS results. A thread takes RUN adjacent weights in one load.

    `scales` is None for floats. GROUP is the number of inputs that share a scale, or 0 for a row.
    """
    if PDL:
        gdc_launch_dependents()
    outputs = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    rows = tl.minimum(outputs, num_outputs - 1).to(tl.int64)  # beyond the end, repeat the last
    runs = tl.arange(0, INPUTS // RUN)[None, :] * RUN
    # [OUTPUTS, runs, RUN]. Loading x in this shape too puts each value in the thread that needs it.
    inputs = tl.zeros([OUTPUTS, 1, 1], tl.int32) + runs[:, :, None] + tl.arange(0, RUN)
    total = tl.zeros([OUTPUTS, INPUTS // RUN], tl.float32)
    for start in tl.static_range(0, NUM_INPUTS, INPUTS):
        inside = (inputs < NUM_INPUTS - start) | (start + INPUTS <= NUM_INPUTS)
        at = weights + rows[:, None, None] * ROW_SIZE + start + inputs
        tile = tl.load(at, mask=inside, other=0, eviction_policy="evict_first")
        if PDL and start == 0:  # weights never change, so the first tile did not have to wait
            gdc_wait()
        sums = tl.sum(_to_float(tile) * tl.load(x + start + inputs, mask=inside, other=0.0), 2)
        if GROUP:
            groups = tl.minimum(start + runs, NUM_INPUTS - 1) // GROUP
            sums *= tl.load(scales + rows[:, None] * (ROW_SIZE // GROUP) + groups)
        total += sums
    result = tl.sum(total, 1)
    if scales is not None and not GROUP:
        result *= tl.load(scales + rows)
    result += tl.load(bias + rows, mask=has_bias != 0, other=0.0)
    tl.store(y + outputs, result, mask=outputs < num_outputs)


def matvec(
    x: Tensor, weights: Tensor, bias: Tensor | None, scales: Tensor | None = None, group: int = 0
) -> Tensor:
    """x is [..., inputs] with one token. Each row of `weights` is contiguous, and may be padded."""
    num_outputs, num_inputs = len(weights), x.shape[-1]
    inputs = max(16, min(_MOST_INPUTS, triton.next_power_of_2(num_inputs)))
    outputs = max(1, _TILE_BYTES // (inputs * weights.itemsize))
    y = x.new_empty((*x.shape[:-1], num_outputs))
    launch(
        *(matvec_kernel, (triton.cdiv(num_outputs, outputs),), x.contiguous(), weights, scales),
        *(y if bias is None else bias, y, int(bias is not None), num_outputs),
        NUM_INPUTS=num_inputs,
        ROW_SIZE=weights.stride(0),
        GROUP=group,
        OUTPUTS=outputs,
        INPUTS=inputs,
        RUN=16 // weights.itemsize,
    )
    return y
