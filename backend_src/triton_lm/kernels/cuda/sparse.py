"""Sparse attention in the Triton language, with the references' signatures.

Each program takes one token, whose heads are the rows of its products. Lengths are read on the
device, and no grid or variant depends on them, so a CUDA graph can hold these kernels.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..blocks import BLOCK_SIZE
from ..reference.sparse import SparseKernels
from ..sparse import EntryLayer, Span
from . import launch as gpus
from .attention import merge_splits
from .launch import launch, wait_for_inputs

_SCORES_AT_ONCE = 1 << 26  # 256 MiB, which is 512 tokens at a context of 128k
_MAX_SPLITS = 16  # of one span
_MAX_SPANS = 2
# These move from step to step, and must not trigger a recompile.
_VARYING = ["tables", "table_starts", "first", "counts", "first_part"]


@triton.jit
def _locate(
    table: tl.tensor, numbers: tl.tensor, is_seen: tl.tensor, block_stride: tl.tensor,
    BLOCK: tl.constexpr, RATE: tl.constexpr, ENTRY: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Where these entries of a sequence start in their layer's memory."""
    last_tokens = (numbers + 1) * RATE - 1
    blocks = tl.load(table + last_tokens // BLOCK, mask=is_seen, other=0)
    return blocks * block_stride + last_tokens % BLOCK // RATE * ENTRY


@triton.jit(do_not_specialize=_VARYING)
def score_keys(
    q: tl.tensor, weights: tl.tensor, entries: tl.tensor, scores: tl.tensor,
    tables: tl.tensor, table_starts: tl.tensor, counts: tl.tensor, block_stride: tl.tensor,
    BLOCK: tl.constexpr, RATE: tl.constexpr, ENTRY: tl.constexpr,
    HEADS: tl.constexpr, HEADS_PAD: tl.constexpr, SIZE_PAD: tl.constexpr,
    BUDGET: tl.constexpr, MOST: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The programs of one token take its keys in turns, COLUMNS at a time."""
    wait_for_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    count = tl.load(counts + token).to(tl.int32)
    if count <= BUDGET:  # all are chosen
        return
    table = tables + tl.load(table_starts + token)
    heads = tl.arange(0, HEADS_PAD)[:, None]
    dims = tl.arange(0, SIZE_PAD)
    q_at = q + (token * HEADS + heads) * ENTRY + dims[None, :]
    query = tl.load(q_at, mask=(heads < HEADS) & (dims < ENTRY)[None, :], other=0.0)
    query = query.to(entries.dtype.element_ty)
    weight = tl.load(weights + token * HEADS + heads, mask=heads < HEADS, other=0.0)
    for start in range(tl.program_id(1) * COLUMNS, count, tl.num_programs(1) * COLUMNS):
        numbers = start + tl.arange(0, COLUMNS)
        is_seen = numbers < count
        k_at = entries + _locate(table, numbers, is_seen, block_stride, BLOCK, RATE, ENTRY)[None, :]
        k_mask = (dims < ENTRY)[:, None] & is_seen[None, :]
        k = tl.load(k_at + dims[:, None], mask=k_mask, other=0.0)
        products = tl.maximum(tl.dot(query, k, input_precision="ieee"), 0.0)
        tl.store(scores + token * MOST + numbers, tl.sum(products * weight, 0), mask=is_seen)


@triton.jit
def _ranks(scores: tl.tensor, is_seen: tl.tensor) -> tl.tensor:
    """Loads floats as integers in [0, 2^32) that have the same order. Both zeros are equal."""
    score = tl.load(scores, mask=is_seen, other=0.0)
    bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True))
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64) + 0x7FFFFFFF + 1


@triton.jit(do_not_specialize=_VARYING)
def take_best(
    scores: tl.tensor, chosen: tl.tensor, counts: tl.tensor,
    BUDGET: tl.constexpr, MOST: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program finds a token's lowest chosen score, a byte at a time, and so sorts nothing."""
    wait_for_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    count = tl.load(counts + token).to(tl.int32)
    scores += token * MOST
    chosen += token * BUDGET
    if count <= BUDGET:
        for start in range(0, BUDGET, TILE):
            numbers = start + tl.arange(0, TILE)
            tl.store(chosen + numbers, tl.where(numbers < count, numbers, -1), numbers < BUDGET)
        return

    lowest = token * 0  # its bytes so far
    wanted = count * 0 + BUDGET  # of the keys whose scores start with those bytes
    digits = tl.arange(0, 256)
    for byte in range(4):
        shift = 24 - 8 * byte
        found = tl.zeros([256], tl.int32)
        for start in range(0, count, TILE):
            numbers = start + tl.arange(0, TILE)
            leading = _ranks(scores + numbers, numbers < count) >> shift
            matches = (numbers < count) & (leading >> 8 == lowest)
            found += tl.histogram((leading & 255).to(tl.int32), 256, mask=matches)
        digit = tl.max(tl.where(tl.cumsum(found, 0, reverse=True) >= wanted, digits, 0))
        wanted -= tl.sum(tl.where(digits > digit, found, 0))
        lowest = lowest * 256 + digit

    taken = count * 0
    for start in range(0, count, TILE):
        numbers = start + tl.arange(0, TILE)
        ranks = _ranks(scores + numbers, numbers < count)
        ties = ((numbers < count) & (ranks == lowest)).to(tl.int32)
        is_early_tie = (ties == 1) & (tl.cumsum(ties, 0) <= wanted)
        keeps = (((numbers < count) & (ranks > lowest)) | is_early_tie).to(tl.int32)
        tl.store(chosen + taken + tl.cumsum(keeps, 0) - 1, numbers, mask=keeps == 1)
        taken += tl.sum(keeps)
        wanted -= tl.sum(ties)


@triton.jit(do_not_specialize=_VARYING)
def attend_span(
    q: tl.tensor, entries: tl.tensor, sinks: tl.tensor, parts: tl.tensor, log_sums: tl.tensor,
    tables: tl.tensor, table_starts: tl.tensor, first: tl.tensor, counts: tl.tensor,
    chosen: tl.tensor, first_part: tl.tensor, scale: tl.tensor, block_stride: tl.tensor,
    BLOCK: tl.constexpr, RATE: tl.constexpr, ENTRY: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    VALUE_START: tl.constexpr, BUDGET: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    KEY_TILE: tl.constexpr, VALUE_TILE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes ROWS heads of a token, and VALUE_TILE of their values, over one split."""
    wait_for_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    value_dims = tl.program_id(1) % tl.cdiv(VALUE, VALUE_TILE) * VALUE_TILE
    value_dims += tl.arange(0, VALUE_TILE)[None, :]
    tile = tl.program_id(1) // tl.cdiv(VALUE, VALUE_TILE)
    kv_head = tile // tl.cdiv(GROUP, ROWS)
    in_group = tile % tl.cdiv(GROUP, ROWS) * ROWS + tl.arange(0, ROWS)
    head = kv_head * GROUP + in_group
    live = in_group < GROUP
    split = tl.program_id(2)
    q_at = q + ((token * (KV_HEADS * GROUP) + head) * KEY)[:, None]
    table = tables + tl.load(table_starts + token)
    count = tl.load(counts + token).to(tl.int32)

    # Online softmax. `top` starts finite, so that a row that sees nothing yields 0 and not NaN.
    top = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, VALUE_TILE], tl.float32)
    if sinks is not None:
        top = tl.where(split == 0, tl.load(sinks + head, mask=live, other=0.0), top)
        total = tl.where(split == 0, 1.0, total)
    for start in range(split * COLUMNS, count, tl.num_programs(2) * COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        is_seen = columns < count
        if chosen is not None:
            numbers = tl.load(chosen + token * BUDGET + columns, mask=is_seen, other=0)
        else:
            numbers = tl.load(first + token) + columns
        at = entries + _locate(table, numbers, is_seen, block_stride, BLOCK, RATE, ENTRY)
        at += kv_head * (ENTRY // KV_HEADS)
        scores = tl.zeros([ROWS, COLUMNS], tl.float32)
        for first_dim in range(0, KEY, KEY_TILE):  # a latent of 576 would be padded to 1,024
            dims = first_dim + tl.arange(0, KEY_TILE)
            query = tl.load(q_at + dims[None, :], live[:, None] & (dims < KEY)[None, :], other=0.0)
            k_mask = (dims < KEY)[:, None] & is_seen[None, :]
            k = tl.load(at[None, :] + dims[:, None], mask=k_mask, other=0.0)
            scores += tl.dot(query.to(k.dtype), k, input_precision="ieee")
        scores = tl.where(is_seen[None, :], scores * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp(scores - new_top[:, None])
        fade = tl.exp(top - new_top)
        v_mask = is_seen[:, None] & (value_dims < VALUE)
        v = tl.load(at[:, None] + VALUE_START + value_dims, mask=v_mask, other=0.0)
        mixed = mixed * fade[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        total = total * fade + tl.sum(weights, 1)
        top = new_top

    total = tl.where(total == 0, 1.0, total)
    row = ((first_part + split) * tl.num_programs(0) + token) * (KV_HEADS * GROUP) + head
    out_mask = live[:, None] & (value_dims < VALUE)
    tl.store(parts + row[:, None] * VALUE + value_dims, mixed / total[:, None], mask=out_mask)
    tl.store(log_sums + row, top + tl.log(total), mask=live)


def _layout_of(layer: EntryLayer) -> dict[str, int]:
    return {
        "BLOCK": BLOCK_SIZE,
        "RATE": layer.rate,
        "ENTRY": layer.kv_heads * layer.width,
    }


def _padded(size: int) -> int:
    return max(16, int(triton.next_power_of_2(size)))


def _columns(gpu: gpus.Gpu, column_bytes: int) -> int:
    """How many entries a program takes at once, within the GPU's shared memory or registers."""
    if not gpu.dot_uses_tensor_cores:
        return 16
    tile_bytes = 32768 if gpu.has_large_shared_memory else 16384
    return max(16, min(64, tile_bytes // column_bytes))


def choose(q: Tensor, weights: Tensor, keys: Span, budget: int, most: int) -> Tensor:
    q = q.contiguous()
    weights = weights.contiguous()
    num_tokens, heads, size = q.shape
    gpu = gpus.gpu_of(q.device)
    at_once = max(16, _SCORES_AT_ONCE // most // 16 * 16)  # every part is aligned like the first
    scores = q.new_empty((min(num_tokens, at_once), most), dtype=torch.float32)
    chosen = q.new_empty((num_tokens, budget), dtype=torch.int32)
    for start in range(0, num_tokens, at_once):
        tokens = slice(start, start + at_once)
        part = keys.of_tokens(tokens)
        rows = len(part.counts)
        launch(
            *(score_keys, (rows, triton.cdiv(4 * gpu.multiprocessors, rows))),
            *(q[tokens], weights[tokens], keys.layer.entries, scores),
            *(part.block_tables, part.table_starts, part.counts, keys.layer.entries.stride(0)),
            **_layout_of(keys.layer),
            HEADS=heads,
            HEADS_PAD=_padded(heads),
            SIZE_PAD=_padded(size),
            BUDGET=budget,
            MOST=most,
            COLUMNS=_columns(gpu, _padded(size) * keys.layer.dtype.itemsize),
            num_stages=2,
        )
        launch(
            *(take_best, (rows,), scores, chosen[tokens], part.counts),
            BUDGET=budget,
            MOST=most,
            TILE=min(2048, max(256, _padded(most))),
            num_warps=8,
        )
    return chosen


def attend(q: Tensor, spans: Sequence[Span], scale: float, sinks: Tensor | None) -> Tensor:
    """Each split of each span gives a part, and the parts are merged by their sums."""
    assert len(spans) <= _MAX_SPANS
    q = q.contiguous()
    num_tokens, heads, _ = q.shape
    layer = spans[0].layer
    gpu = gpus.gpu_of(q.device)
    group = heads // layer.kv_heads
    rows = min(_padded(group), 32 if gpu.dot_uses_tensor_cores else 16)
    value_tile = min(_padded(layer.value_size), 512 if gpu.dot_uses_tensor_cores else 128)
    tiles = layer.kv_heads * triton.cdiv(group, rows) * triton.cdiv(layer.value_size, value_tile)
    splits = max(1, min(_MAX_SPLITS, 2 * gpu.multiprocessors // (num_tokens * tiles)))
    shape = (len(spans) * splits, num_tokens, heads, layer.value_size)
    parts = q.new_empty(shape, dtype=q.dtype if splits == 1 else torch.float32)
    log_sums = q.new_empty(shape[:3], dtype=torch.float32)
    for index, span in enumerate(spans):
        chosen = None if span.chosen is None else span.chosen.contiguous()
        launch(
            *(attend_span, (num_tokens, tiles, splits), q),
            *(span.layer.entries, None if index else sinks, parts, log_sums),
            *(span.block_tables, span.table_starts, span.first, span.counts),
            *(chosen, index * splits, scale, span.layer.entries.stride(0)),
            **_layout_of(span.layer),
            KV_HEADS=layer.kv_heads,
            GROUP=group,
            KEY=layer.key_size,
            VALUE=layer.value_size,
            VALUE_START=layer.value_start,
            BUDGET=0 if chosen is None else chosen.shape[1],
            ROWS=rows,
            COLUMNS=_columns(gpu, value_tile * layer.dtype.itemsize),
            KEY_TILE=min(_padded(layer.key_size), 64),
            VALUE_TILE=value_tile,
            num_warps=8 if rows * value_tile > 4096 else 4,
            num_stages=2,
        )
    if len(parts) == 1:
        return parts[0]
    out = q.new_empty(shape[1:])
    most_parts = _MAX_SPANS * (1 if splits == 1 else _MAX_SPLITS)
    tile = min(value_tile, 512 // most_parts)
    launch(
        *(merge_splits, (num_tokens * heads, triton.cdiv(layer.value_size, tile))),
        *(parts, log_sums, out, len(parts)),
        VALUE=layer.value_size,
        TILE=tile,
        SPLITS=most_parts,
        num_warps=1,
    )
    return out


KERNELS = SparseKernels(choose, attend)
