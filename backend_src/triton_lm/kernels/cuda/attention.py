"""Paged attention in the Triton language, with the reference's signature."""

from contextlib import nullcontext
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..blocks import BLOCK_SIZE
from ..paged import AttentionLayer, PackedBatch
from ..reference import attention as reference

_BUSY = 256  # programs that fill a large card; with fewer, each context is split
_MAX_SPLITS = 16
# Steps as (sequences, tokens in each) that between them use every variant of the kernel: a decode
# with split contexts, a decode without, and a prefill.
VARIANT_STEPS = ((1, 1), (_BUSY // 2 + 1, 1), (1, 17))
# These move from step to step, and must not trigger a recompile.
_VARYING = ["query_starts", "lengths", "table_starts", "tables", "num_sequences", "num_tokens"]


@triton.jit(do_not_specialize=[*_VARYING, "q_head", "q_token"])  # type: ignore[untyped-decorator]
def paged_attention(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, sinks: tl.tensor,
    out: tl.tensor, log_sums: tl.tensor,
    query_starts: tl.tensor, lengths: tl.tensor, table_starts: tl.tensor, tables: tl.tensor,
    num_sequences: tl.tensor, num_tokens: tl.tensor, q_head: tl.tensor, q_token: tl.tensor,
    scale: tl.tensor, softcap: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
    KEY: tl.constexpr, VALUE: tl.constexpr, KEY_PAD: tl.constexpr, VALUE_PAD: tl.constexpr,
    KEY_SLOT: tl.constexpr, KEY_DIM: tl.constexpr, WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr, SINKS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, SPLIT: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes ROWS (token, head) pairs of one sequence and key head, over one split."""
    tile, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    # Sequence i owns the tiles from query_starts[i] * GROUP // ROWS + i. Bisect for ours.
    sequence, beyond = 0, num_sequences
    while sequence + 1 < beyond:
        middle = (sequence + beyond) // 2
        if tl.load(query_starts + middle) * GROUP // ROWS + middle <= tile:
            sequence = middle
        else:
            beyond = middle
    start = tl.load(query_starts + sequence)  # int64, like every offset that derives from a load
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
    begin = end * 0
    if WINDOW > 0:
        begin = tl.maximum(begin, base + first_pair // GROUP + 1 - WINDOW)
    share = tl.cdiv(tl.cdiv(end - begin, tl.num_programs(2)), COLUMNS) * COLUMNS
    begin += split * share
    end = tl.minimum(end, begin + share)

    # Online softmax. `top` starts finite, so that a row that sees nothing yields 0 and not NaN.
    top = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, VALUE_PAD], tl.float32)
    if SINKS:
        top = tl.where(split == 0, tl.load(sinks + head), top)
        total = tl.where(split == 0, 1.0, total)
    for offset in range(0, (end - begin).to(tl.int32), COLUMNS):
        columns = begin + offset + tl.arange(0, COLUMNS)
        written = columns < end
        block = tl.load(table + columns // BLOCK, mask=written, other=0) * KV_HEADS + kv_head
        k_at = keys + (block * (BLOCK * KEY) + columns % BLOCK * KEY_SLOT)[None, :]
        k_mask = (key_dims < KEY)[:, None] & written[None, :]
        k = tl.load(k_at + key_dims[:, None] * KEY_DIM, mask=k_mask, other=0.0)
        scores = tl.dot(query, k, input_precision="ieee") * scale
        if SOFTCAP:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # tanh
        distance = position[:, None] - columns[None, :]
        visible = written[None, :] & (distance >= 0)
        if WINDOW > 0:
            visible &= distance < WINDOW
        scores = tl.where(visible, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        v_at = values + ((block * BLOCK + columns % BLOCK) * VALUE)[:, None] + value_dims[None, :]
        v = tl.load(v_at, mask=written[:, None] & (value_dims < VALUE)[None, :], other=0.0)
        mixed = mixed * fade[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        top, total = new_top, total * fade + tl.sum(weights, 1)

    total = tl.where(total == 0, 1.0, total)
    row = (split * num_tokens + start + token) * (KV_HEADS * GROUP) + head
    out_at = out + row[:, None] * VALUE + value_dims[None, :]
    tl.store(out_at, mixed / total[:, None], mask=live[:, None] & (value_dims < VALUE)[None, :])
    if SPLIT:
        tl.store(log_sums + row, top + tl.log(total), mask=live)


def kernel_for(layer: AttentionLayer) -> reference.Attend:
    return attend if max(layer.key_size, layer.value_size) <= 256 else reference.attend


def _is_decoding(layer: AttentionLayer, num_tokens: int, num_sequences: int) -> bool:
    """Whether the average sequence's (token, head) pairs fit the smallest tile."""
    return num_tokens * (layer.heads // layer.kv_heads) <= 16 * num_sequences


def count_splits(layer: AttentionLayer, num_tokens: int, num_sequences: int) -> int:
    """How many programs share each context, so that a few sequences still fill the card."""
    programs = num_sequences * layer.kv_heads
    if not _is_decoding(layer, num_tokens, num_sequences) or 2 * programs > _BUSY:
        return 1
    return min(_MAX_SPLITS, int(triton.next_power_of_2(_BUSY // programs)))


def constants(layer: AttentionLayer, num_tokens: int, num_sequences: int) -> dict[str, Any]:
    """The compile-time arguments. They depend on no length, so a CUDA graph can hold them."""
    key_pad, value_pad = (
        max(16, triton.next_power_of_2(size)) for size in (layer.key_size, layer.value_size)
    )
    # Tiles shrink as a head's bytes grow, to stay within the 64 KB of shared memory of sm_75.
    tile = max(16, min(64, 8192 // (max(key_pad, value_pad) * layer.dtype.itemsize)))
    return {
        "KV_HEADS": layer.kv_heads,
        "GROUP": layer.heads // layer.kv_heads,
        "BLOCK": BLOCK_SIZE,
        "KEY": layer.key_size,
        "VALUE": layer.value_size,
        "KEY_PAD": key_pad,
        "VALUE_PAD": value_pad,
        "KEY_SLOT": layer.keys.stride(2),
        "KEY_DIM": layer.keys.stride(3),
        "WINDOW": layer.window,
        "SOFTCAP": bool(layer.softcap),
        "SINKS": layer.sinks is not None,
        "ROWS": 16 if _is_decoding(layer, num_tokens, num_sequences) else min(64, 2 * tile),
        "COLUMNS": tile,
        "SPLIT": count_splits(layer, num_tokens, num_sequences) > 1,
    }


LAUNCH = {"num_warps": 4, "num_stages": 2}


def attend(q: Tensor, k: Tensor, v: Tensor, layer: AttentionLayer, batch: PackedBatch) -> Tensor:
    layer.write(k, v, batch)
    q = q if q.stride(3) == 1 else q.contiguous()
    tokens, sequences = q.shape[2], batch.num_sequences
    fixed = constants(layer, tokens, sequences)
    splits = count_splits(layer, tokens, sequences)
    shape = (splits, tokens, layer.heads)
    out = q.new_empty((*shape, layer.value_size), dtype=q.dtype if splits == 1 else torch.float32)
    log_sums = q.new_empty(shape, dtype=torch.float32)
    grid = (tokens * fixed["GROUP"] // fixed["ROWS"] + sequences, layer.kv_heads, splits)
    # Triton launches on the current device, and accelerate's hooks do not switch it.
    with torch.cuda.device(q.device) if q.is_cuda else nullcontext():
        paged_attention[grid](
            *(q, layer.keys, layer.values, log_sums if layer.sinks is None else layer.sinks),
            *(out, log_sums, batch.query_starts, batch.lengths),
            *(batch.table_starts, batch.block_tables),
            *(sequences, tokens, q.stride(1), q.stride(2), layer.scale, layer.softcap),
            **fixed,
            **LAUNCH,
        )
    if splits == 1:
        return out
    return (out * log_sums.softmax(0)[..., None]).sum(0, keepdim=True).to(q.dtype)
