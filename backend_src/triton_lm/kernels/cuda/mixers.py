"""The mixers' operations in one launch each, with the reference's signatures. They sum in fp32.

Nothing that varies between steps is specialized on, so the self-check compiles every variant.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..paged import PackedBatch
from ..states import L2_EPSILON, NO_SLOT, TILE, ConvLayer, Gating, RecurrentLayer, StateChunk
from .launch import launch, unit_stride, wait_for_inputs

_CHANNELS_TILE = 128
_TOKENS_TILE = 16
_NO_SLOT = tl.constexpr(NO_SLOT)
_L2_EPSILON = tl.constexpr(L2_EPSILON)
_CHUNK_FIELDS = tl.constexpr(len(StateChunk._fields))


@triton.jit(do_not_specialize=["x", "chunks", "x_token", "ring_rows"])
def convolve_kernel(
    x: tl.tensor, y: tl.tensor, chunks: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    inputs: tl.tensor, x_token: tl.tensor, slot_stride: tl.tensor, ring_rows: tl.tensor,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, SILU: tl.constexpr,
    CHANNELS_TILE: tl.constexpr, TOKENS_TILE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes some channels of one chunk. `bias` may be None."""
    wait_for_inputs(PDL)
    chunk = chunks + tl.program_id(0) * _CHUNK_FIELDS
    first, num_tokens = tl.load(chunk), tl.load(chunk + 1)
    start, slot = tl.load(chunk + 2), tl.load(chunk + 3)
    channels = tl.program_id(1) * CHANNELS_TILE + tl.arange(0, CHANNELS_TILE)[None, :]
    exists = channels < CHANNELS
    x += first * x_token + channels
    y += first * CHANNELS + channels
    ring = inputs + slot * slot_stride + channels
    for begin in range(0, num_tokens, TOKENS_TILE):
        tokens = begin + tl.arange(0, TOKENS_TILE)[:, None]
        live = exists & (tokens < num_tokens)
        sums = tl.zeros((TOKENS_TILE, CHANNELS_TILE), tl.float32)
        if bias is not None:
            sums += tl.load(bias + channels, mask=exists, other=0.0)
        for tap in tl.static_range(WIDTH):
            sources = tokens - (WIDTH - 1 - tap)
            is_earlier = (sources < 0) & (start + sources >= 0)
            rows = (start + sources) % ring_rows
            new = tl.load(x + sources * x_token, mask=live & (sources >= 0), other=0.0)
            earlier = tl.load(ring + rows * CHANNELS, mask=live & is_earlier, other=0.0)
            factors = tl.load(weight + tap * CHANNELS + channels, mask=exists, other=0.0)
            sums += factors * (new.to(tl.float32) + earlier.to(tl.float32))
        if SILU:
            sums *= tl.sigmoid(sums)
        tl.store(y + tokens * CHANNELS, tl.where(slot == _NO_SLOT, 0.0, sums), mask=live)
    if slot != _NO_SLOT:
        tl.debug_barrier()  # every thread has read the rows that are now replaced
        for begin in range(tl.maximum(0, num_tokens - ring_rows), num_tokens, TOKENS_TILE):
            tokens = begin + tl.arange(0, TOKENS_TILE)[:, None]
            live = exists & (tokens < num_tokens)
            latest = tl.load(x + tokens * x_token, mask=live)
            tl.store(ring + (start + tokens) % ring_rows * CHANNELS, latest, mask=live)


def convolve(x: Tensor, layer: ConvLayer, batch: PackedBatch) -> Tensor:
    x = unit_stride(x)
    y = x.new_empty(x.shape)
    launch(
        *(convolve_kernel, (len(batch.state_chunks), triton.cdiv(layer.channels, _CHANNELS_TILE))),
        *(x, y, batch.state_chunks, layer.weight, layer.bias, layer.inputs),
        *(x.stride(0), layer.inputs.stride(0), layer.inputs.shape[1]),
        CHANNELS=layer.channels,
        WIDTH=layer.width,
        SILU=layer.silu,
        CHANNELS_TILE=_CHANNELS_TILE,
        TOKENS_TILE=_TOKENS_TILE,
    )
    return y


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Far below zero, 1 + e^x would round most of e^x away, so a series takes over."""
    power = tl.exp(-tl.abs(x))
    series = power * (1 - power * (0.5 - power / 3))
    return tl.maximum(x, 0.0) + tl.where(power < 0.01, series, tl.log(1 + power))


@triton.jit(
    do_not_specialize=[
        *("q", "k", "v", "rates", "log_decays", "chunks", "shared_rows", "update_rows"),
        *("q_token", "k_token", "v_token", "rate_token", "decay_token"),
    ]
)
def recur_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, rates: tl.tensor, log_decays: tl.tensor,
    y: tl.tensor, chunks: tl.tensor,
    states: tl.tensor, decays: tl.tensor, keys: tl.tensor, updates: tl.tensor,
    scan_decay: tl.tensor, scan_bias: tl.tensor, scan_skip: tl.tensor,
    least_step: tl.tensor, most_step: tl.tensor,
    q_token: tl.tensor, k_token: tl.tensor, v_token: tl.tensor,
    rate_token: tl.tensor, decay_token: tl.tensor,
    slot_stride: tl.tensor, shared_rows: tl.tensor, update_rows: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    PADDED: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes one tile of one head through a chunk, and holds it in its registers.

    `log_decays` is None for Mamba 2, and the five constants of its scan are for the delta rule.
    """
    wait_for_inputs(PDL)
    chunk = chunks + tl.program_id(1) * _CHUNK_FIELDS
    first, num_tokens = tl.load(chunk), tl.load(chunk + 1)
    start, slot = tl.load(chunk + 2), tl.load(chunk + 3)
    num_drafts, num_accepted = tl.load(chunk + 4), tl.load(chunk + 5)
    tile = tl.program_id(0)  # among those of all heads
    head = tile // (VALUE_SIZE // TILE)
    dims = tl.arange(0, PADDED)
    live = dims < KEY_SIZE
    key_columns = head // (HEADS // KEY_HEADS) * KEY_SIZE + dims
    columns = tile * TILE + tl.arange(0, TILE)
    if slot == _NO_SLOT:
        for row in range(first, first + num_tokens):
            tl.store(y + row * (HEADS * VALUE_SIZE) + columns, tl.zeros((TILE,), tl.float32))
        return

    cells = (tile * KEY_SIZE + dims[:, None]) * TILE + tl.arange(0, TILE)[None, :]
    stored = states + slot * slot_stride + cells
    decay_ring = decays + slot * slot_stride + head
    key_ring = keys + slot * slot_stride + key_columns
    update_ring = updates + slot * slot_stride + columns
    state = tl.load(stored, mask=live[:, None] & (start > 0), other=0.0)
    for position in range(start - num_accepted, start):
        decay = tl.load(decay_ring + position % shared_rows * HEADS)
        key = tl.load(key_ring + position % shared_rows * (KEY_HEADS * KEY_SIZE), live, other=0.0)
        update = tl.load(update_ring + position % update_rows * (HEADS * VALUE_SIZE))
        state = decay * state + key[:, None] * update[None, :]
    tl.debug_barrier()  # every thread has read the updates that the new drafts replace

    num_settled = num_tokens - num_drafts
    for token in range(num_tokens):
        row = first + token
        query = tl.load(q + row * q_token + key_columns, live, other=0.0).to(tl.float32)
        key = tl.load(k + row * k_token + key_columns, live, other=0.0).to(tl.float32)
        value = tl.load(v + row * v_token + columns).to(tl.float32)
        rate = tl.load(rates + row * rate_token + head).to(tl.float32)
        if log_decays is None:
            rate = tl.clamp(_softplus(rate + tl.load(scan_bias + head)), least_step, most_step)
            decay = tl.exp(tl.load(scan_decay + head) * rate)
            update = rate * value
        else:
            query *= tl.rsqrt((tl.sum(query * query) + _L2_EPSILON) * KEY_SIZE)
            key *= tl.rsqrt(tl.sum(key * key) + _L2_EPSILON)
            decay = tl.exp(tl.load(log_decays + row * decay_token + head).to(tl.float32))
            update = rate * (value - decay * tl.sum(key[:, None] * state, 0))
        state = decay * state + key[:, None] * update[None, :]
        out = tl.sum(query[:, None] * state, 0)
        if log_decays is None:
            out += tl.load(scan_skip + head) * value
        tl.store(y + row * (HEADS * VALUE_SIZE) + columns, out)
        if token == num_settled - 1:
            tl.store(stored, state, mask=live[:, None])
        if token >= num_settled:  # tiles that share a decay or a key all write the same numbers
            shared_row = (start + token) % shared_rows
            tl.store(decay_ring + shared_row * HEADS, decay)
            tl.store(key_ring + shared_row * (KEY_HEADS * KEY_SIZE), key, live)
            tl.store(update_ring + (start + token) % update_rows * (HEADS * VALUE_SIZE), update)


def recur(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rates: Tensor,
    log_decays: Tensor | None,
    layer: RecurrentLayer,
    batch: PackedBatch,
) -> Tensor:
    y = layer.empty_output(v)
    q, k, v, rates = (unit_stride(x.flatten(1)) for x in (q, k, v, rates))
    log_decays = None if log_decays is None else unit_stride(log_decays)
    padded = triton.next_power_of_2(layer.key_size)
    launch(
        *(recur_kernel, (layer.heads * layer.value_size // TILE, len(batch.state_chunks))),
        *(q, k, v, rates, log_decays, y, batch.state_chunks),
        *(layer.states, layer.decays, layer.keys, layer.updates),
        *(layer.scan or [None] * 5),
        *(0 if x is None else x.stride(0) for x in (q, k, v, rates, log_decays)),
        *(layer.states.stride(0), layer.keys.shape[1], layer.updates.shape[1]),
        HEADS=layer.heads,
        KEY_HEADS=layer.key_heads,
        KEY_SIZE=layer.key_size,
        VALUE_SIZE=layer.value_size,
        PADDED=padded,
        TILE=TILE,
        num_warps=max(1, padded // 128),  # one warp's sums need no barrier
    )
    return y


@triton.jit(do_not_specialize=["gate", "gate_row"])
def gated_norm_kernel(
    x: tl.tensor, gate: tl.tensor, weight: tl.tensor, y: tl.tensor,
    gate_row: tl.tensor, epsilon: tl.tensor,
    WIDTH: tl.constexpr, GROUP: tl.constexpr, PADDED: tl.constexpr,
    BEFORE_NORM: tl.constexpr, SILU: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes one group of one row."""
    wait_for_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * GROUP + tl.arange(0, PADDED)
    live = tl.arange(0, PADDED) < GROUP
    values = tl.load(x + row * WIDTH + columns, mask=live, other=0.0).to(tl.float32)
    gates = tl.load(gate + row * gate_row + columns, mask=live, other=0.0).to(tl.float32)
    gated = values * tl.sigmoid(gates)
    if SILU:
        gated *= gates
    normed = gated if BEFORE_NORM else values
    scale = tl.rsqrt(tl.sum(normed * normed) / GROUP + epsilon)
    tl.store(y + row * WIDTH + columns, gated * scale * tl.load(weight + columns, live), live)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, gating: Gating) -> Tensor:
    width = len(weight)
    gate = unit_stride(gate.reshape(-1, width))
    y = torch.empty(x.shape, dtype=gate.dtype, device=x.device)
    padded = triton.next_power_of_2(gating.group_size)
    launch(
        *(gated_norm_kernel, (len(gate), width // gating.group_size)),
        *(x.contiguous(), gate, weight, y, gate.stride(0), gating.epsilon),
        WIDTH=width,
        GROUP=gating.group_size,
        PADDED=padded,
        BEFORE_NORM=gating.is_before_norm,
        SILU=gating.is_silu,
        num_warps=max(1, min(16, padded // 512)),
    )
    return y
