"""A step's whole prompts, as the runners and the pooling read them."""

from array import array
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...kernels.blocks import blocks_for
from ..runners.layout import lay_out
from ..step import Chunk, ForwardInput, Pooled, ints


class Texts:
    """T tokens of S texts, one after another. A pair counts as one text."""

    def __init__(self, inputs: ForwardInput, pooled: Sequence[Pooled]) -> None:
        # The engine's blocks hold nothing, so a step fills the scratch's blocks in order.
        layout = lay_out(replace(inputs, block_tables=np.arange(len(inputs.block_tables))))
        self.token_ids = layout.token_ids  # [T]
        self.positions = layout.positions  # [T] within its text
        self.lengths = layout.lengths  # [S]
        self.starts = layout.query_starts[:-1]  # [S] among the T
        self.first_pooled = ints(part.first_pooled for part in pooled)  # [S]
        second_starts = ints(part.second_start for part in pooled).repeat(self.lengths)
        self.token_types = (self.positions >= second_starts).astype(np.int64)  # [T]
        self.layout = replace(layout, ahead=self.lengths.repeat(self.lengths) - 1 - self.positions)

    @classmethod
    def of(cls, prompts: list[list[int]]) -> "Texts":
        """For the checks at load. The later half of each prompt is a pair's second text."""
        chunks = [Chunk(ids, 0, 1, array("q", [0] * blocks_for(len(ids)))) for ids in prompts]
        return cls(ForwardInput.of(chunks), [Pooled((len(ids) + 1) // 2) for ids in prompts])
