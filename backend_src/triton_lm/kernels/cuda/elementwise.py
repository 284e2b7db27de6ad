"""The small operations in one launch each, with the reference's signatures. They sum in fp32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import launch, unit_stride, wait_for_inputs

_GATE_TILE = 1024
_HEADS_TILE = 8


@triton.jit
def silu_gate_kernel(
    x: tl.tensor, y: tl.tensor, width: tl.tensor, TILE: tl.constexpr, PDL: tl.constexpr
) -> None:
    wait_for_inputs(PDL)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    at, live = x + 2 * row * width + columns, columns < width
    gate, up = tl.load(at, mask=live).to(tl.float32), tl.load(at + width, mask=live)
    tl.store(y + row * width + columns, gate * tl.sigmoid(gate) * up, mask=live)


def silu_gate(x: Tensor) -> Tensor:
    width = x.shape[-1] // 2
    y = x.new_empty((*x.shape[:-1], width))
    grid = (y.numel() // width, triton.cdiv(width, _GATE_TILE))
    launch(silu_gate_kernel, grid, x.contiguous(), y, width, TILE=_GATE_TILE)
    return y


@triton.jit
def norm_kernel(
    x: tl.tensor, addend: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    total: tl.tensor, y: tl.tensor, width: tl.tensor, epsilon: tl.tensor,
    CENTERED: tl.constexpr, PADDED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes one row. `addend` and `bias` may be None."""
    wait_for_inputs(PDL)
    columns = tl.arange(0, PADDED)
    at, live = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    row, factors = tl.load(x + at, mask=live, other=0.0), tl.load(weight + columns, mask=live)
    if addend is not None:
        row += tl.load(addend + at, mask=live, other=0.0)  # rounded, as the model's own sum is
        tl.store(total + at, row, mask=live)
    wide = row.to(tl.float32)
    if CENTERED:
        wide = tl.where(live, wide - tl.sum(wide) / width, 0.0)
    normed = wide * tl.rsqrt(tl.sum(wide * wide) / width + epsilon) * factors
    if bias is not None:
        normed += tl.load(bias + columns, mask=live)
    tl.store(y + at, normed, mask=live)


def norm(
    x: Tensor,
    addend: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    epsilon: float,
    centered: bool,
) -> tuple[Tensor, Tensor]:
    x, width = x.contiguous(), len(weight)
    addend = None if addend is None else addend.contiguous()
    total, y = x if addend is None else torch.empty_like(x), torch.empty_like(x)
    padded = triton.next_power_of_2(width)
    launch(
        *(norm_kernel, (x.numel() // width,), x, addend, weight, bias, total, y, width, epsilon),
        CENTERED=centered,
        PADDED=padded,
        num_warps=max(1, min(16, padded // 512)),
    )
    return total, y


@triton.jit
def _rotate(
    x: tl.tensor, y: tl.tensor, cos: tl.tensor, sin: tl.tensor, head_stride: tl.tensor,
    heads: tl.tensor, NUM_HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
    PADDED: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> None:  # fmt: skip
    """Some heads of one token. Elements from WIDTH on get a cosine of 1 and a sine of 0."""
    dims = tl.arange(0, PADDED)[None, :]
    if INTERLEAVED:
        angles, is_first, partners = dims // 2, dims % 2 == 0, dims ^ 1
    else:
        angles, is_first, partners = dims, dims < WIDTH // 2, (dims + WIDTH // 2) % WIDTH
    turns, live = dims < WIDTH, (heads < NUM_HEADS) & (dims < SIZE)
    own = tl.load(x + heads * head_stride + dims, mask=live).to(tl.float32)
    other = tl.load(x + heads * head_stride + partners, mask=live & turns, other=0.0).to(tl.float32)
    cosine = tl.load(cos + angles, mask=turns, other=1.0)
    sine = tl.load(sin + angles, mask=turns, other=0.0)
    rotated = own * cosine + tl.where(is_first, -other, other) * sine
    tl.store(y + heads * SIZE + dims, rotated, mask=live)


@triton.jit(do_not_specialize=["cos", "sin", "angle_token"])
def rotary_kernel(
    q: tl.tensor, k: tl.tensor, new_q: tl.tensor, new_k: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    q_head: tl.tensor, q_token: tl.tensor, k_head: tl.tensor, k_token: tl.tensor,
    angle_token: tl.tensor,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
    PADDED: tl.constexpr, INTERLEAVED: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes TILE heads of one token. The tiles of k come after those of q."""
    wait_for_inputs(PDL)
    token, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    cos, sin = cos + token * angle_token, sin + token * angle_token
    heads, q_tiles = tile * TILE + tl.arange(0, TILE)[:, None], (Q_HEADS + TILE - 1) // TILE
    if tile < q_tiles:
        _rotate(
            q + token * q_token, new_q + token * Q_HEADS * SIZE, cos, sin, q_head, heads,
            Q_HEADS, SIZE, WIDTH, PADDED, INTERLEAVED,
        )  # fmt: skip
    else:
        _rotate(
            k + token * k_token, new_k + token * K_HEADS * SIZE, cos, sin, k_head,
            heads - q_tiles * TILE, K_HEADS, SIZE, WIDTH, PADDED, INTERLEAVED,
        )  # fmt: skip


def rotary(
    inputs: tuple[Tensor, ...], cos: Tensor, sin: Tensor, interleaved: bool
) -> tuple[Tensor, ...]:
    _, _, tokens, size = inputs[0].shape
    heads = [x.shape[1] for x in inputs]
    outputs = [x.new_empty((1, tokens, x.shape[1], size)).transpose(1, 2) for x in inputs]
    q, k = unit_stride(inputs[0]), unit_stride(inputs[-1])
    if not (cos.stride() == sin.stride() and cos.stride(2) == 1):
        cos, sin = cos.contiguous(), sin.contiguous()
    launch(
        *(rotary_kernel, (tokens, sum(triton.cdiv(count, _HEADS_TILE) for count in heads))),
        *(q, k, outputs[0], outputs[-1], cos, sin),
        *(q.stride(1), q.stride(2), k.stride(1), k.stride(2), cos.stride(1)),
        Q_HEADS=heads[0],
        K_HEADS=heads[-1],
        SIZE=size,
        WIDTH=cos.shape[2] * (2 if interleaved else 1),
        PADDED=triton.next_power_of_2(size),
        INTERLEAVED=interleaved,
        TILE=_HEADS_TILE,
    )
    return tuple(outputs)
