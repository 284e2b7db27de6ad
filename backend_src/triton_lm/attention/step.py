"""A batch as the tensors that a packed forward reads."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain

import numpy as np
import torch
from numpy.typing import NDArray

from ..scheduling.sequence import PAGE_SIZE, Batch, Sequence, pages_for

Span = tuple[int, int, int, int]  # first query, end query, length, start in `tables`


@dataclass(frozen=True)
class Layout:
    """A step on the host. `flat` holds Step's arrays in order, with the page tables last."""

    flat: NDArray[np.int64]
    num_tokens: int
    num_logits: int
    spans: list[Span]  # one for each sequence

    @property
    def logit_rows(self) -> NDArray[np.int64]:
        return self.flat[3 * self.num_tokens :][: self.num_logits]


def lay_out(batch: Batch[Sequence], pad_to: int = 0, scratch_page: int = 0) -> Layout:
    """With `pad_to`, every token is a sequence of its own and fillers write to `scratch_page`.

    All arrays but the tables then have one shape for each `pad_to`, as a graph needs.
    """
    token_ids: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    logit_rows: list[int] = []
    tables: list[int] = []
    spans: list[Span] = []
    for chunk in batch.chunks:
        pages, shift = chunk.sequence.pages, len(token_ids) - chunk.start
        new = range(chunk.start, chunk.end)
        if pad_to:
            spans += [(p + shift, p + shift + 1, p + 1, len(tables)) for p in new]
        else:
            spans.append((chunk.start + shift, chunk.end + shift, chunk.end, len(tables)))
        token_ids += chunk.tokens
        positions += new
        slots += [pages[p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for p in new]
        logit_rows += [p + shift for p in chunk.logit_positions]
        tables += pages[: pages_for(chunk.end)]
    for row in range(len(token_ids), pad_to):
        token_ids.append(0)
        positions.append(0)
        slots.append(scratch_page * PAGE_SIZE)
        logit_rows.append(row)
        spans.append((row, row + 1, 1, len(tables)))
        tables.append(scratch_page)
    _, ends, lengths, table_starts = zip(*spans, strict=True)
    arrays = chain(
        token_ids, positions, slots, logit_rows, [0], ends, lengths, table_starts, tables
    )
    return Layout(np.fromiter(arrays, np.int64), len(token_ids), len(logit_rows), spans)


class Step:
    """Views of a Layout's `flat` on a device. T tokens and S sequences, with no padding."""

    def __init__(self, layout: Layout, flat: torch.Tensor) -> None:
        self.layout, self._flat = layout, flat
        tokens, sequences = layout.num_tokens, len(layout.spans)
        sizes = [tokens, tokens, tokens, layout.num_logits, sequences + 1, sequences, sequences]
        (
            self.token_ids,  # [T]
            self.positions,  # [T]
            self.slots,  # [T] page * PAGE_SIZE + offset
            self.logit_rows,  # the tokens whose logits are wanted
            self.query_starts,  # [S + 1] each sequence's first token among the T
            self.lengths,  # [S] cached plus new tokens
            self.table_starts,  # [S] each sequence's first page in `tables`
            self.tables,
        ) = flat.tensor_split(list(accumulate(sizes)))
        self._elsewhere: dict[torch.device, Step] = {}

    def on(self, device: torch.device) -> "Step":
        """This step for a layer that a device map put somewhere else."""
        if device == self._flat.device:
            return self
        if device not in self._elsewhere:
            self._elsewhere[device] = Step(self.layout, self._flat.to(device))
        return self._elsewhere[device]

    @cached_property
    def places(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Each new token's page and offset."""
        return self.slots // PAGE_SIZE, self.slots % PAGE_SIZE
