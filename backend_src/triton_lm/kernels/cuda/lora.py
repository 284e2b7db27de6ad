"""LoRA's updates in two launches. Each token reads its own LoRA's weights, and no others."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..reference import lora as reference
from ..reference.lora import LowRank
from .launch import launch, wait_for_inputs

# These kernels read a LoRA once for each token. With more tokens, the reference's two products on
# tensor cores are the better way.
MOST_TOKENS = 256
_INPUTS = 1024  # in a tile
_OUTPUTS = 256
_RANKS = 16


@triton.jit(do_not_specialize=["loras", "max_rank"])
def shrink_kernel(
    x: tl.tensor, down: tl.tensor, scales: tl.tensor, bounds: tl.tensor, loras: tl.tensor,
    hidden: tl.tensor, max_rank: tl.tensor,
    NUM_INPUTS: tl.constexpr, INPUTS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program multiplies one token by one row of its LoRA's `down`."""
    wait_for_inputs(PDL)
    token, index = tl.program_id(0).to(tl.int64), tl.program_id(1)
    lora = tl.load(loras + token)
    row = tl.load(bounds + lora) + index
    if row < tl.load(bounds + lora + 1):
        total = tl.zeros([INPUTS], tl.float32)
        for start in tl.static_range(0, NUM_INPUTS, INPUTS):
            inputs = start + tl.arange(0, INPUTS)
            live = inputs < NUM_INPUTS
            weights = tl.load(down + row * NUM_INPUTS + inputs, mask=live, other=0.0).to(tl.float32)
            total += weights * tl.load(x + token * NUM_INPUTS + inputs, mask=live, other=0.0)
        tl.store(hidden + token * max_rank + index, tl.sum(total) * tl.load(scales + row))


@triton.jit(do_not_specialize=["loras", "max_rank"])
def expand_kernel(
    y: tl.tensor, up: tl.tensor, bounds: tl.tensor, loras: tl.tensor, hidden: tl.tensor,
    y_stride: tl.tensor, max_rank: tl.tensor,
    NUM_OUTPUTS: tl.constexpr, OUTPUTS: tl.constexpr, RANKS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program adds to OUTPUTS results of one token."""
    wait_for_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    outputs = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    lora, live = tl.load(loras + token), outputs < NUM_OUTPUTS
    first = tl.load(bounds + lora)
    rank = tl.load(bounds + lora + 1) - first
    if rank > 0:
        total, start = tl.zeros([OUTPUTS], tl.float32), 0
        while start < rank:
            indices = start + tl.arange(0, RANKS)
            factors = tl.load(hidden + token * max_rank + indices, mask=indices < rank, other=0.0)
            at = up + (first + indices)[:, None] * NUM_OUTPUTS + outputs
            weights = tl.load(at, mask=(indices < rank)[:, None] & live, other=0.0)
            total += tl.sum(weights * factors[:, None], 0)
            start += RANKS
        to = y + token * y_stride + outputs
        tl.store(to, tl.load(to, mask=live) + total, mask=live)


def add_lora(x: Tensor, y: Tensor, updates: LowRank, loras: Tensor) -> None:
    if len(x) > MOST_TOKENS or y.stride(1) != 1:
        reference.add_lora(x, y, updates, loras)
        return
    x, loras, rank = x.contiguous(), loras.contiguous(), updates.max_rank
    hidden = x.new_empty((len(x), rank), dtype=torch.float32)
    launch(
        *(shrink_kernel, (len(x), rank), x, updates.down, updates.scales, updates.bounds, loras),
        *(hidden, rank),
        NUM_INPUTS=x.shape[1],
        INPUTS=_INPUTS,
    )
    launch(
        *(expand_kernel, (len(x), triton.cdiv(y.shape[1], _OUTPUTS)), y, updates.up),
        *(updates.bounds, loras, hidden, y.stride(0), rank),
        NUM_OUTPUTS=y.shape[1],
        OUTPUTS=_OUTPUTS,
        RANKS=_RANKS,
    )
