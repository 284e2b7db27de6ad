"""Repetition, presence and frequency penalties, from token counts that stay on the device."""

import torch
from torch import Tensor

from ..step import Penalties
from ..transfer import fill_placeholders


class TokenCounts:
    """Each running sequence has one row in two [sequences, vocab] tables, at its state index."""

    def __init__(self, max_sequences: int, vocab_size: int, device: torch.device) -> None:
        # Rows are cleared when a sequence first needs them, so a CPU backs only those in use.
        self._in_prompt = torch.empty(max_sequences, vocab_size, dtype=torch.bool, device=device)
        self._in_output = torch.empty_like(self._in_prompt, dtype=torch.float32)

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        for table in (self._in_prompt, self._in_output):
            table[targets] = table[sources]

    def update(self, new: Penalties[Tensor], sampled: Tensor | None) -> None:
        if len(new.cleared_states):
            self._in_prompt.index_fill_(0, new.cleared_states, False)
            self._in_output.index_fill_(0, new.cleared_states, 0)
            states, token_ids = new.prompt_tokens.T
            self._in_prompt.view(-1).index_fill_(0, self._cells(states, token_ids), True)
        states, token_ids = new.output_tokens.T
        self._count(self._in_output, states, fill_placeholders(token_ids, sampled))

    def penalize(
        self, scores: Tensor, penalties: Penalties[Tensor], repetition: bool, counted: bool
    ) -> Tensor:
        """`scores` is [P, vocab]. The flags say which of the two kinds of penalty any row has."""
        counts = self._in_output.index_select(0, penalties.state_indices)
        if len(penalties.draft_tokens):
            self._count(counts, *penalties.draft_tokens.T)
        if repetition:  # as in transformers: divide positive scores, and multiply negative ones
            seen = self._in_prompt.index_select(0, penalties.state_indices) | counts.bool()
            factor = penalties.repetition[:, None]
            penalized = scores.clamp(max=0).mul_(factor).addcdiv_(scores.clamp(min=0), factor)
            scores = torch.where(seen, penalized, scores)
        if counted:  # as OpenAI defines them, on the output alone
            presence = counts.sign().mul_(penalties.presence[:, None])
            scores = scores - presence.addcmul_(counts, penalties.frequency[:, None])
        return scores

    def _cells(self, rows: Tensor, token_ids: Tensor) -> Tensor:
        return rows * self._in_output.shape[1] + token_ids

    def _count(self, table: Tensor, rows: Tensor, token_ids: Tensor) -> None:
        table.view(-1).index_add_(0, self._cells(rows, token_ids), table.new_ones(len(rows)))
