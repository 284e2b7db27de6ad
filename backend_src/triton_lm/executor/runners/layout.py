"""Works out each token's position and cache slot for a packed forward."""

from dataclasses import fields, replace

import numpy as np

from ...kernels.blocks import BLOCK_SIZE, blocks_for
from ...kernels.paged import Layout
from ...kernels.states import NO_SLOT, StateChunk
from ..step import ForwardInput, Ints, ints


def lay_out(inputs: ForwardInput, num_groups: int = 1) -> Layout:
    query_ends = inputs.num_tokens.cumsum()
    lengths = inputs.starts + inputs.num_tokens
    block_tables, table_starts = _joined_tables(inputs, num_groups)
    rows = np.arange(len(inputs.token_ids))
    owners = np.arange(len(lengths)).repeat(inputs.num_tokens)  # [T] each token's sequence
    positions = rows + (lengths - query_ends)[owners]
    blocks = block_tables[table_starts[:, owners] + positions // BLOCK_SIZE]
    state_columns = (  # the fields of StateChunk
        *(query_ends - inputs.num_tokens, inputs.num_tokens, inputs.starts),
        *(inputs.slots, inputs.num_drafts, inputs.num_accepted),
    )
    return Layout(
        token_ids=inputs.token_ids,
        positions=positions,
        model_positions=positions + inputs.position_shifts[owners],
        ahead=inputs.ahead if len(inputs.ahead) else np.zeros_like(positions),
        loras=inputs.loras[owners],
        slot_mapping=blocks * BLOCK_SIZE + positions % BLOCK_SIZE,
        logit_rows=rows[positions >= (lengths - inputs.num_logits)[owners]],
        query_starts=np.append(0, query_ends),
        lengths=lengths,
        table_starts=table_starts,
        state_chunks=np.array(state_columns).T,
        block_tables=block_tables,
    )


def _joined_tables(inputs: ForwardInput, num_groups: int) -> tuple[Ints, Ints]:
    """Each group's tables after those of the one before, and [groups, S] where each starts."""
    starts = (inputs.num_blocks.cumsum() - inputs.num_blocks)[None]
    if not len(inputs.window_tables):
        return inputs.block_tables, starts
    if not len(inputs.block_tables):  # every layer has a window
        starts = starts[:0]
    num_windowed = num_groups - len(starts)
    by_group = inputs.window_tables.reshape(-1, num_windowed).T
    group_starts = len(inputs.block_tables) + by_group.shape[1] * np.arange(num_windowed)
    counts = inputs.num_window_blocks // num_windowed
    window_starts = group_starts[:, None] + (counts.cumsum() - counts - inputs.window_starts)
    return np.append(inputs.block_tables, by_group), np.vstack([starts, window_starts])


def empty_layout(num_groups: int) -> Layout:
    nothing = ints(())
    layout = Layout(*(nothing for _ in fields(Layout)))
    rows = nothing.reshape(num_groups, 0)
    chunks = nothing.reshape(0, len(StateChunk._fields))
    return replace(
        layout, slot_mapping=rows, table_starts=rows, query_starts=ints([0]), state_chunks=chunks
    )


def pad_decode(layout: Layout, size: int, scratch_block: int) -> Layout:
    """The same tokens as `size` sequences of one token each, which is a decode graph's shape.

    The fillers at the end write their keys and values to `scratch_block`. For recurrent layers,
    which must take a sequence's tokens in order, the chunks stay whole.
    """
    positions = _filled(layout.positions, size, 0)
    table_starts = layout.table_starts.repeat(np.diff(layout.query_starts), axis=1)
    return Layout(
        token_ids=_filled(layout.token_ids, size, 0),
        positions=positions,
        model_positions=_filled(layout.model_positions, size, 0),
        ahead=np.zeros(size, np.int64),
        loras=_filled(layout.loras, size, 0),
        slot_mapping=_filled(layout.slot_mapping, size, scratch_block * BLOCK_SIZE),
        logit_rows=np.arange(size),
        query_starts=np.arange(size + 1),
        lengths=positions + 1,
        table_starts=_filled(table_starts, size, len(layout.block_tables)),
        state_chunks=_padded_chunks(layout, size, size),
        block_tables=np.append(layout.block_tables, scratch_block),
    )


def pad_mixed(layout: Layout, size: int, most: int, scratch_block: int) -> Layout:
    """The same sequences in `size` tokens, with room for `most` sequences and rows of logits.

    One more sequence holds the filler tokens, and all its blocks are `scratch_block`. The sequences
    after that have no tokens.
    """
    num_fillers = size - len(layout.token_ids)
    filler_slots = scratch_block * BLOCK_SIZE + np.arange(size) % BLOCK_SIZE
    return Layout(
        token_ids=_filled(layout.token_ids, size, 0),
        positions=_filled(layout.positions, size, 0),
        model_positions=_filled(layout.model_positions, size, 0),
        ahead=_filled(layout.ahead, size, 0),
        loras=_filled(layout.loras, size, 0),
        slot_mapping=_filled(layout.slot_mapping, size, filler_slots),
        logit_rows=_filled(layout.logit_rows, most, 0),
        query_starts=_filled(layout.query_starts, most + 2, size),
        lengths=_filled(np.append(layout.lengths, num_fillers), most + 1, 0),
        table_starts=_filled(layout.table_starts, most + 1, len(layout.block_tables)),
        state_chunks=_padded_chunks(layout, size, most),
        block_tables=np.append(layout.block_tables, np.full(blocks_for(size), scratch_block)),
    )


def _padded_chunks(layout: Layout, size: int, most: int) -> Ints:
    """Room for `most` sequences, with no tokens in those that are missing, and then the fillers."""
    num_tokens = len(layout.token_ids)
    chunks = np.empty((most + 1, len(StateChunk._fields)), np.int64)
    chunks[:] = StateChunk(0, 0, 0, NO_SLOT, 0, 0)
    chunks[: len(layout.state_chunks)] = layout.state_chunks
    chunks[-1] = StateChunk(num_tokens, size - num_tokens, 0, NO_SLOT, 0, 0)
    return chunks


def _filled(values: Ints, size: int, filler: int | Ints) -> Ints:
    """Along the last axis."""
    result = np.full((*values.shape[:-1], size), filler)
    result[..., : values.shape[-1]] = values
    return result
