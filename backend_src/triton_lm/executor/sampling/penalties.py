"""Repetition, presence and frequency penalties, from token counts that stay on the device."""

import torch
from torch import Tensor

from ..step import Penalties
from ..transfer import fill_placeholders


class TokenCounts:
    """Each running sequence has one row in two [sequences, vocab] tables, at its state index."""

    def __init__(self, max_sequences: int, vocab_size: int, device: torch.device) -> None:
        # Rows are cleared when a sequence first needs them, so a CPU backs only those in use.
        self._seen = torch.empty(max_sequences, vocab_size, dtype=torch.bool, device=device)
        self._generated = torch.empty_like(self._seen, dtype=torch.float32)

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        for table in (self._seen, self._generated):
            table[targets] = table[sources]

    def update(self, new: Penalties[Tensor], sampled: Tensor | None) -> None:
        if len(new.cleared_states):
            self._seen.index_fill_(0, new.cleared_states, False)
            self._generated.index_fill_(0, new.cleared_states, 0)
            _mark(self._seen, self._cells(*new.prompt_tokens.T))
        states, token_ids = new.output_tokens.T
        cells = self._cells(states, fill_placeholders(token_ids, sampled))
        _mark(self._seen, cells)
        _count(self._generated, cells)

    def penalize_repetition(self, scores: Tensor, penalties: Penalties[Tensor]) -> Tensor:
        """As in transformers: a seen token's score is divided, or multiplied if it is negative."""
        seen, factor = (
            self._seen.index_select(0, penalties.state_indices),
            penalties.repetition[:, None],
        )
        if len(penalties.draft_tokens):
            _mark(seen, self._cells(*penalties.draft_tokens.T))
        penalized = scores.clamp(max=0).mul_(factor).addcdiv_(scores.clamp(min=0), factor)
        return torch.where(seen, penalized, scores, out=penalized)

    def penalize_counts(self, scores: Tensor, penalties: Penalties[Tensor]) -> Tensor:
        """The presence and frequency penalties as OpenAI defines them, over the output alone."""
        counts = self._generated.index_select(0, penalties.state_indices)
        if len(penalties.draft_tokens):
            _count(counts, self._cells(*penalties.draft_tokens.T))
        presence = counts.sign().mul_(penalties.presence[:, None])
        return scores - presence.addcmul_(counts, penalties.frequency[:, None])

    def _cells(self, rows: Tensor, token_ids: Tensor) -> Tensor:
        """Indices into a flattened [rows, vocab] table."""
        return token_ids.add(rows, alpha=self._seen.shape[1])


def _mark(table: Tensor, cells: Tensor) -> None:
    table.view(-1).index_fill_(0, cells, True)


def _count(table: Tensor, cells: Tensor) -> None:
    table.view(-1).index_add_(0, cells, table.new_ones(len(cells)))
