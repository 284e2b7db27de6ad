"""Works out each token's position and cache slot for a packed forward."""

import numpy as np

from ...kernels.blocks import BLOCK_SIZE
from ...kernels.paged import Layout
from ..step import ForwardInput, Ints


def lay_out(inputs: ForwardInput) -> Layout:
    query_ends, lengths = inputs.num_tokens.cumsum(), inputs.starts + inputs.num_tokens
    table_starts = inputs.num_blocks.cumsum() - inputs.num_blocks
    rows = np.arange(len(inputs.token_ids))
    owners = np.arange(len(lengths)).repeat(inputs.num_tokens)  # [T] each token's sequence
    positions = rows + (lengths - query_ends)[owners]
    blocks = inputs.block_tables[table_starts[owners] + positions // BLOCK_SIZE]
    return Layout(
        token_ids=inputs.token_ids,
        positions=positions,
        slot_mapping=blocks * BLOCK_SIZE + positions % BLOCK_SIZE,
        logit_rows=rows[positions >= (lengths - inputs.num_logits)[owners]],
        query_starts=np.append(0, query_ends),
        lengths=lengths,
        table_starts=table_starts,
        block_tables=inputs.block_tables,
    )


def pad(layout: Layout, size: int, scratch_block: int) -> Layout:
    """The same tokens as `size` sequences of one token each, which is the shape of a graph.

    The fillers at the end write their keys and values to `scratch_block`.
    """

    def filled(values: Ints, filler: int) -> Ints:
        result = np.full(size, filler)
        result[: len(values)] = values
        return result

    positions = filled(layout.positions, 0)
    table_starts = layout.table_starts.repeat(np.diff(layout.query_starts))
    return Layout(
        token_ids=filled(layout.token_ids, 0),
        positions=positions,
        slot_mapping=filled(layout.slot_mapping, scratch_block * BLOCK_SIZE),
        logit_rows=np.arange(size),
        query_starts=np.arange(size + 1),
        lengths=positions + 1,
        table_starts=filled(table_starts, len(layout.block_tables)),
        block_tables=np.append(layout.block_tables, scratch_block),
    )
