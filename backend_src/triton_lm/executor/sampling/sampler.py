"""Chooses a token for every row of a step's logits. On a GPU, nothing here waits for a value."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding

from ..step import Draws, SamplingInput, StepInput, flatten, unflatten
from ..transfer import upload, upload_all
from . import filters
from .penalties import TokenCounts


class Sampler:
    def __init__(self, vocab_size: int, max_sequences: int, device: torch.device) -> None:
        self._vocab_size, self._device = vocab_size, device
        self._counts = TokenCounts(max_sequences, vocab_size, device)
        # [256, 8]: for each byte of a mask, what to add to the scores of its eight tokens.
        bits = torch.arange(256)[:, None] >> torch.arange(8) & 1
        self._bans = torch.where(bits == 1, 0.0, -torch.inf).to(device)

    def sample(self, logits: Tensor, step: StepInput, sampled: Tensor | None) -> dict[str, Tensor]:
        """The fields of StepOutput, on the device. `sampled` fills the step's placeholders."""
        host = step.sampling
        parts: SamplingInput[Tensor] = unflatten(
            SamplingInput, upload_all(flatten(host), self._device)
        )
        if len(step.forward.state_copies):
            self._counts.copy(*upload(step.forward.state_copies, self._device).T)
        if parts.penalties:
            self._counts.update(parts.penalties, sampled)

        log_probs = logits.float().log_softmax(-1)
        scores = self._scores(logits, log_probs, parts, host)
        best, token_ids = scores.max(-1)
        if parts.draws and host.draws:
            token_ids[parts.draws.rows] = _draw(scores[parts.draws.rows], parts.draws, host.draws)
        if parts.scoring:
            token_ids[parts.scoring.rows] = parts.scoring.token_ids

        chosen = log_probs.gather(1, token_ids[:, None])
        results = {"token_ids": token_ids, "log_probs": chosen[:, 0], "best_scores": best}
        if host.with_ranks:
            results["ranks"] = (log_probs > chosen).sum(-1) + 1
        if count := min(self._vocab_size, host.num_top_log_probs):
            results["top_log_probs"], results["top_ids"] = log_probs.topk(count)
        if host.beams:
            values, ids = scores.topk(min(self._vocab_size, host.beams.num_candidates))
            results["candidate_scores"], results["candidate_ids"] = values, ids
            results["candidate_log_probs"] = log_probs.gather(1, ids)
        return results

    def _scores(
        self,
        logits: Tensor,
        log_probs: Tensor,
        parts: SamplingInput[Tensor],
        host: SamplingInput[NDArray[Any]],
    ) -> Tensor:
        """[rows, vocab]: the logits after biases, penalties and bans, in transformers' order."""
        vocab_size = self._vocab_size  # a model's output layer may be padded beyond it
        scores = logits[:, :vocab_size].float()
        if not (parts.beams or parts.biases or parts.penalties or parts.masks):
            return scores
        scores = scores.clone(memory_format=torch.contiguous_format)
        if beams := parts.beams:  # beam search penalizes log-probabilities, as transformers does
            scores[beams.rows] = log_probs[beams.rows, :vocab_size]
        if biases := parts.biases:
            cells = biases.rows * vocab_size + biases.token_ids
            scores.view(-1).index_add_(0, cells, biases.amounts)
        if (penalties := parts.penalties) and host.penalties:
            rows = scores.index_select(0, penalties.rows)
            if (host.penalties.repetition != 1).any():
                rows = self._counts.penalize_repetition(rows, penalties)
            if host.penalties.presence.any() or host.penalties.frequency.any():
                rows = self._counts.penalize_counts(rows, penalties)
            scores.index_copy_(0, penalties.rows, rows)
        if masks := parts.masks:
            bans = embedding(masks.bits.int(), self._bans).flatten(1)
            scores.index_add_(0, masks.rows, bans[:, :vocab_size])
        return scores


def _draw(scores: Tensor, draws: Draws[Tensor], host: Draws[NDArray[Any]]) -> Tensor:
    """The Gumbel-max draw. A row's noise depends on its seed and on nothing else in the batch."""
    scores = scores / draws.temperature[:, None]
    if largest := int(host.top_k.max()):
        scores = filters.top_k(scores, draws.top_k.long(), largest)
    if host.top_p.min() < 1:
        scores = filters.top_p(scores, draws.top_p)
    if host.min_p.any():
        scores = filters.min_p(scores, draws.min_p)
    noise, generator = torch.empty_like(scores), torch.Generator(scores.device)
    for row, seed in zip(noise, host.seeds.tolist(), strict=True):
        row.uniform_(generator=generator.manual_seed(seed))
    return (scores - noise.clamp_(1e-20, 1 - 2**-24).log_().neg_().log_()).argmax(-1)
