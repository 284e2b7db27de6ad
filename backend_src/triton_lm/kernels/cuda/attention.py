"""Paged attention in the Triton language, with the reference's signature."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..blocks import BLOCK_SIZE
from ..paged import AttentionLayer, PackedBatch
from ..reference import attention as reference
from .launch import Gpu, gpu_of, launch, unit_stride, wait_for_inputs

_MAX_SPLITS = 32
_HEADS_TILE = 8
# These move from step to step, and must not trigger a recompile.
_VARYING = [
    "ahead", "query_starts", "lengths", "table_starts", "tables", "num_sequences", "num_tokens",
]  # fmt: skip


@triton.jit(do_not_specialize=["slot_mapping"])
def write_cache(
    k: tl.tensor, v: tl.tensor, keys: tl.tensor, values: tl.tensor, slot_mapping: tl.tensor,
    k_head: tl.tensor, k_token: tl.tensor, v_head: tl.tensor, v_token: tl.tensor,
    block_stride: tl.tensor,
    KV_HEADS: tl.constexpr, BLOCK: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    KEY_PAD: tl.constexpr, VALUE_PAD: tl.constexpr, KEY_SLOT: tl.constexpr, KEY_DIM: tl.constexpr,
    TILE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program copies TILE heads of one token."""
    wait_for_inputs(PDL)
    token, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    heads, slot = heads[:, None], tl.load(slot_mapping + token)
    block, offset = slot // BLOCK * block_stride, slot % BLOCK
    key_dims, value_dims = tl.arange(0, KEY_PAD)[None, :], tl.arange(0, VALUE_PAD)[None, :]
    k_mask = (heads < KV_HEADS) & (key_dims < KEY)
    v_mask = (heads < KV_HEADS) & (value_dims < VALUE)
    key = tl.load(k + token * k_token + heads * k_head + key_dims, mask=k_mask)
    value = tl.load(v + token * v_token + heads * v_head + value_dims, mask=v_mask)
    k_at = keys + block + heads * (BLOCK * KEY) + offset * KEY_SLOT
    tl.store(k_at + key_dims * KEY_DIM, key, k_mask)
    tl.store(values + block + (heads * BLOCK + offset) * VALUE + value_dims, value, v_mask)


@triton.jit
def _owner_of(
    tile: tl.tensor, query_starts: tl.tensor, num_sequences: tl.tensor,
    GROUP: tl.constexpr, ROWS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Sequence i owns the tiles from query_starts[i] * GROUP // ROWS + i. Bisect for this one's."""
    sequence, beyond = 0, num_sequences
    while sequence + 1 < beyond:
        middle = (sequence + beyond) // 2
        if tl.load(query_starts + middle) * GROUP // ROWS + middle <= tile:
            sequence = middle
        else:
            beyond = middle
    return sequence


@triton.jit(do_not_specialize=_VARYING)
def paged_attention(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, sinks: tl.tensor, slopes: tl.tensor,
    out: tl.tensor, log_sums: tl.tensor, ahead: tl.tensor,
    query_starts: tl.tensor, lengths: tl.tensor, table_starts: tl.tensor, tables: tl.tensor,
    num_sequences: tl.tensor, num_tokens: tl.tensor, q_head: tl.tensor, q_token: tl.tensor,
    block_stride: tl.tensor, scale: tl.tensor, softcap: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
    KEY: tl.constexpr, VALUE: tl.constexpr, KEY_PAD: tl.constexpr, VALUE_PAD: tl.constexpr,
    KEY_SLOT: tl.constexpr, KEY_DIM: tl.constexpr, WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr, MOST_AHEAD: tl.constexpr, SOFTCAP: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, SPLIT: tl.constexpr, DECODING: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes ROWS (token, head) pairs of one sequence and key head, over one split."""
    wait_for_inputs(PDL)
    tile, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if DECODING:  # each sequence has one token, and so the same number of tiles
        sequence = (tile // tl.cdiv(GROUP, ROWS)).to(tl.int64)
        start, count, first_pair = sequence, 1, tile % tl.cdiv(GROUP, ROWS) * ROWS
    else:
        sequence = _owner_of(tile, query_starts, num_sequences, GROUP, ROWS)
        start = tl.load(query_starts + sequence)  # int64, like every offset from a load
        count = tl.load(query_starts + sequence + 1) - start
        first_pair = (tile - start * GROUP // ROWS - sequence) * ROWS
        if first_pair >= count * GROUP:
            return
    base = tl.load(lengths + sequence) - count
    table = tables + tl.load(table_starts + sequence)

    pairs = first_pair + tl.arange(0, ROWS)
    token, head = pairs // GROUP, kv_head * GROUP + pairs % GROUP
    live, position = token < count, base + token
    key_dims, value_dims = tl.arange(0, KEY_PAD), tl.arange(0, VALUE_PAD)
    q_at = q + (head * q_head + (start + token) * q_token)[:, None] + key_dims[None, :]
    query = tl.load(q_at, mask=live[:, None] & (key_dims < KEY)[None, :], other=0.0)

    end = base + tl.minimum(count, (first_pair + ROWS - 1) // GROUP + 1)
    if ahead is not None:
        later = tl.load(ahead + start + token, mask=live, other=0)
        if MOST_AHEAD > 0:
            later = tl.minimum(later, MOST_AHEAD)
        end = tl.max(tl.where(live, position + later + 1, 0))
    begin = end * 0
    if CHUNKED:
        begin = (base + first_pair // GROUP) // WINDOW * WINDOW
    elif WINDOW > 0:
        begin = tl.maximum(begin, base + first_pair // GROUP + 1 - WINDOW)
    share = tl.cdiv(tl.cdiv((end - begin).to(tl.int32), tl.num_programs(2)), COLUMNS) * COLUMNS
    begin += split * share
    end = tl.minimum(end, begin + share)

    # Online softmax. `top` starts finite, so that a row that sees nothing yields 0 and not NaN.
    top = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, VALUE_PAD], tl.float32)
    if sinks is not None:
        top = tl.where(split == 0, tl.load(sinks + head), top)
        total = tl.where(split == 0, 1.0, total)
    for offset in range(0, (end - begin).to(tl.int32), COLUMNS):
        columns = begin + offset + tl.arange(0, COLUMNS)
        written = columns < end
        block = tl.load(table + columns // BLOCK, mask=written, other=0) * block_stride
        k_at = keys + (block + kv_head * (BLOCK * KEY) + columns % BLOCK * KEY_SLOT)[None, :]
        k_mask = (key_dims < KEY)[:, None] & written[None, :]
        k = tl.load(k_at + key_dims[:, None] * KEY_DIM, mask=k_mask, other=0.0)
        scores = tl.dot(query, k, input_precision="ieee") * scale
        if SOFTCAP:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # tanh
        distance = position[:, None] - columns[None, :]
        if ahead is not None:
            visible = written[None, :] & (distance >= -later[:, None])
        else:
            visible = written[None, :] & (distance >= 0)
        if CHUNKED:
            visible &= distance <= (position % WINDOW)[:, None]
        elif WINDOW > 0:
            visible &= distance < WINDOW
        if slopes is not None:
            steps = distance.to(tl.int32)
            if ahead is not None:
                steps = tl.abs(steps)
            scores -= tl.load(slopes + head)[:, None] * steps
        scores = tl.where(visible, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        v_rows = block + (kv_head * BLOCK + columns % BLOCK) * VALUE
        v_at = values + v_rows[:, None] + value_dims[None, :]
        v = tl.load(v_at, mask=written[:, None] & (value_dims < VALUE)[None, :], other=0.0)
        mixed = mixed * fade[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        top, total = new_top, total * fade + tl.sum(weights, 1)

    total = tl.where(total == 0, 1.0, total)
    row = (split * num_tokens + start + token) * (KV_HEADS * GROUP) + head
    out_at = out + row[:, None] * VALUE + value_dims[None, :]
    tl.store(out_at, mixed / total[:, None], mask=live[:, None] & (value_dims < VALUE)[None, :])
    if SPLIT:
        tl.store(log_sums + row, top + tl.log(total), mask=live)


@triton.jit(do_not_specialize=["num_splits"])
def merge_splits(
    parts: tl.tensor, log_sums: tl.tensor, out: tl.tensor, num_splits: tl.tensor,
    VALUE: tl.constexpr, TILE: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes TILE values of one (token, head) pair. Splits weigh by their sums."""
    wait_for_inputs(PDL)
    splits = tl.arange(0, SPLITS)[:, None]
    dims = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    pair = tl.program_id(0).to(tl.int64)
    rows, live = splits * tl.num_programs(0) + pair, splits < num_splits
    logs = tl.load(log_sums + rows, mask=live, other=float("-inf"))
    part = tl.load(parts + rows * VALUE + dims, mask=live & (dims < VALUE), other=0.0)
    weights = tl.exp(logs - tl.max(logs))
    merged = tl.sum(part * weights, 0, keep_dims=True) / tl.sum(weights)
    tl.store(out + pair * VALUE + dims, merged, mask=dims < VALUE)


def kernel_for(layer: AttentionLayer) -> reference.Attend:
    """Larger heads than these do not fit in shared memory, even in the smallest tiles."""
    multiplies_halves = gpu_of(layer.device).dot_uses_tensor_cores and layer.dtype.itemsize == 2
    fits = layer.key_size <= (1024 if multiplies_halves else 512) and layer.value_size <= 512
    return attend if fits else reference.attend


class Tiles(NamedTuple):
    rows: int  # (token, head) pairs
    columns: int  # cached tokens
    num_warps: int
    num_stages: int


def tiles_for(gpu: Gpu, head_bytes: int, decoding: bool, split: bool) -> Tiles:
    """Tuned on an H100. Tiles shrink as a head grows, to stay within the GPU's shared memory."""
    if not gpu.dot_uses_tensor_cores:
        # A thread then holds its operands in registers. Larger tiles spill them to memory.
        return Tiles(16, 16, 4, 1) if decoding else Tiles(32, 16, 8, 1)
    tile_bytes = 16384 if gpu.has_large_shared_memory else 8192
    columns = max(16, min(64, tile_bytes // head_bytes))
    if not decoding:
        return Tiles(min(64, 2 * columns), columns, 4, 3 if gpu.has_large_shared_memory else 2)
    if split:  # narrow tiles divide a short context more evenly
        return Tiles(16, columns, 2, 2)
    return Tiles(16, 2 * columns if gpu.has_large_shared_memory else columns, 4, 2)


def wide_tiles_for(gpu: Gpu, head_size: int, dtype: torch.dtype, decoding: bool) -> Tiles:
    """For heads of over 256, as in Gemma 4. They are chosen to fit, and have not been tuned."""
    if not gpu.dot_uses_tensor_cores or dtype == torch.float32:  # the operands are held in fp32
        return Tiles(8, 16, 8, 1)
    if decoding:
        return Tiles(16, 16, 4, 2)
    return Tiles(32 if head_size <= 512 else 16, 16, 8, 2)


def count_splits(layer: AttentionLayer, num_sequences: int) -> int:
    """How many programs share each context when decoding, so that a few sequences fill the GPU."""
    programs = num_sequences * layer.kv_heads
    return max(1, min(_MAX_SPLITS, 2 * gpu_of(layer.device).multiprocessors // programs))


def variant_steps(layer: AttentionLayer) -> list[tuple[int, int]]:
    """Steps, as (sequences, tokens in each), that between them use every variant of the kernels.

    Triton also compiles for whether a stride is a multiple of 16, which the lengths can decide.
    """
    unsplit = gpu_of(layer.device).multiprocessors // layer.kv_heads + 1
    decodes = [1, 2, 16, unsplit | 1, triton.cdiv(unsplit, 16) * 16]
    return [(count, 1) for count in decodes] + [(1, 16), (1, 17)]


def attend(q: Tensor, k: Tensor, v: Tensor, layer: AttentionLayer, batch: PackedBatch) -> Tensor:
    """The grids and variants depend on no sequence's length, so a CUDA graph can hold them."""
    q, k, v = map(unit_stride, (q, k, v))
    tokens, sequences, group = q.shape[2], batch.num_sequences, layer.heads // layer.kv_heads
    key_pad, value_pad = (
        max(16, triton.next_power_of_2(size)) for size in (layer.key_size, layer.value_size)
    )
    cache_layout = {
        "KV_HEADS": layer.kv_heads,
        "BLOCK": BLOCK_SIZE,
        "KEY": layer.key_size,
        "VALUE": layer.value_size,
        "KEY_PAD": key_pad,
        "VALUE_PAD": value_pad,
        "KEY_SLOT": layer.keys.stride(2),
        "KEY_DIM": layer.keys.stride(3),
    }
    # Also that of the values. It is no constant, as it changes when groups get their shared blocks.
    block_stride = layer.keys.stride(0)
    launch(
        *(write_cache, (tokens, triton.cdiv(layer.kv_heads, _HEADS_TILE))),
        *(k, v, layer.keys, layer.values, batch.slot_mapping),
        *(k.stride(1), k.stride(2), v.stride(1), v.stride(2), block_stride),
        **cache_layout,
        TILE=_HEADS_TILE,
    )

    decoding, head_size = batch.is_decoding, max(key_pad, value_pad)
    splits = count_splits(layer, sequences) if decoding else 1
    if head_size > 256:
        tiles = wide_tiles_for(gpu_of(q.device), head_size, layer.dtype, decoding)
    else:
        tiles = tiles_for(gpu_of(q.device), head_size * layer.dtype.itemsize, decoding, splits > 1)
    if decoding:
        num_tiles = sequences * triton.cdiv(group, tiles.rows)
    else:  # enough, however the tokens are shared out
        num_tiles = tokens * group // tiles.rows + sequences
    out = q.new_empty((1, tokens, layer.heads, layer.value_size))
    parts = out if splits == 1 else q.new_empty((splits, *out.shape[1:]), dtype=torch.float32)
    log_sums = q.new_empty(parts.shape[:3], dtype=torch.float32)
    looks_ahead = layer.is_two_way and not decoding  # nothing follows a sequence's only token
    launch(
        *(paged_attention, (num_tiles, layer.kv_heads, splits)),
        *(q, layer.keys, layer.values, layer.sinks, layer.slopes, parts, log_sums),
        batch.ahead if looks_ahead else None,
        *(batch.query_starts, batch.lengths, batch.table_starts, batch.block_tables),
        *(sequences, tokens, q.stride(1), q.stride(2), block_stride, layer.scale, layer.softcap),
        **cache_layout,
        GROUP=group,
        WINDOW=layer.window,
        CHUNKED=layer.is_chunked,
        MOST_AHEAD=layer.most_ahead if looks_ahead else 0,
        SOFTCAP=bool(layer.softcap),
        ROWS=tiles.rows,
        COLUMNS=tiles.columns,
        SPLIT=splits > 1,
        DECODING=decoding,
        num_warps=tiles.num_warps,
        num_stages=tiles.num_stages,
    )
    if splits > 1:
        launch(
            *(merge_splits, (tokens * layer.heads, value_pad // 16), parts, log_sums, out, splits),
            VALUE=layer.value_size,
            TILE=16,
            SPLITS=_MAX_SPLITS,
            num_warps=1,
        )
    return out
