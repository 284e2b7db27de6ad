"""The token counts behind the penalties, which stay on the device between steps."""

import torch
from torch import Tensor

from ...kernels.reference.sampling import PenaltyInput
from ..step import Penalties
from ..transfer import fill_placeholders


class TokenCounts:
    """Each running sequence has one row in two [sequences, vocab] tables, at its state index."""

    def __init__(self, max_sequences: int, vocab_size: int, device: torch.device) -> None:
        # Rows are cleared when a sequence first needs them, so a CPU backs only those in use.
        self._seen = torch.empty(max_sequences, vocab_size, dtype=torch.bool, device=device)
        self._generated = torch.empty_like(self._seen, dtype=torch.float32)
        self.in_use = False  # until a request has a penalty, there is nothing to copy

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        for table in (self._seen, self._generated):
            table[targets] = table[sources]

    def update(self, new: Penalties[Tensor], sampled: Tensor | None) -> None:
        self.in_use = True
        if len(new.cleared_states):
            self._seen.index_fill_(0, new.cleared_states, False)
            self._generated.index_fill_(0, new.cleared_states, 0)
            _mark(self._seen, self._cells(*new.prompt_tokens.T))
        states, token_ids = new.output_tokens.T
        cells = self._cells(states, fill_placeholders(token_ids, sampled))
        _mark(self._seen, cells)
        _count(self._generated, cells)

    def penalty_input(self, new: Penalties[Tensor]) -> PenaltyInput:
        table_rows = new.slots
        seen = self._seen
        counts = self._generated
        if len(new.draft_tokens):  # they may be wrong, so they are counted in a copy
            seen = seen.index_select(0, table_rows)
            counts = counts.index_select(0, table_rows)
            table_rows = torch.arange(len(table_rows), device=table_rows.device)
            _mark(seen, cells := self._cells(*new.draft_tokens.T))
            _count(counts, cells)
        amounts = new.repetition, new.presence, new.frequency
        return PenaltyInput(new.rows, table_rows, seen, counts, *amounts)

    def _cells(self, rows: Tensor, token_ids: Tensor) -> Tensor:
        """Indices into a flattened [rows, vocab] table."""
        return token_ids.add(rows, alpha=self._seen.shape[1])


def _mark(table: Tensor, cells: Tensor) -> None:
    table.view(-1).index_fill_(0, cells, True)


def _count(table: Tensor, cells: Tensor) -> None:
    table.view(-1).index_add_(0, cells, table.new_ones(len(cells)))
