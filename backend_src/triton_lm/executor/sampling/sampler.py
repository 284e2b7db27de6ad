"""Chooses a token for every row of a step's logits. On a GPU, nothing here waits for a value."""

import torch
from torch import Tensor
from torch.nn.functional import embedding

from ...kernels.reference.sampling import DrawInput
from ...kernels.table import Kernels
from ..step import SamplingInput, StepInput
from ..transfer import upload, upload_parts
from .penalties import TokenCounts


class Sampler:
    def __init__(
        self, vocab_size: int, max_sequences: int, device: torch.device, kernels: Kernels
    ) -> None:
        self._vocab_size = vocab_size
        self._device = device
        self._kernels = kernels
        self._counts = TokenCounts(max_sequences, vocab_size, device)
        # [256, 8]: for each byte of a mask, what to add to the scores of its eight tokens.
        bits = torch.arange(256)[:, None] >> torch.arange(8) & 1
        self._bans = torch.where(bits == 1, 0.0, -torch.inf).to(device)

    def sample(self, logits: Tensor, step: StepInput, sampled: Tensor | None) -> dict[str, Tensor]:
        """The fields of StepOutput, on the device. `sampled` fills the step's placeholders."""
        host = step.sampling
        parts = upload_parts(host, self._device)
        if len(step.forward.state_copies) and self._counts.in_use:
            self._counts.copy(*upload(step.forward.state_copies, self._device).T)
        if parts.penalties:
            self._counts.update(parts.penalties, sampled)

        wide = logits.float()
        log_probs = wide.log_softmax(-1)
        scores = wide[:, : self._vocab_size]  # a model's output layer may be padded beyond it
        if parts.beams or parts.biases or parts.penalties or parts.forced or parts.masks:
            scores = (scores.clone() if wide is logits else scores).contiguous()
            self._adjust(scores, log_probs, parts)
        best, token_ids = self._kernels.best(scores)
        if parts.draws:
            token_ids[parts.draws.rows] = self._kernels.draw(scores, DrawInput(**vars(parts.draws)))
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
            results["candidate_scores"] = values
            results["candidate_ids"] = ids
            results["candidate_log_probs"] = log_probs.gather(1, ids)
        return results

    def _adjust(self, scores: Tensor, log_probs: Tensor, parts: SamplingInput[Tensor]) -> None:
        """Apply biases, penalties and bans to the scores in place, in transformers' order."""
        vocab_size = self._vocab_size
        if beams := parts.beams:  # beam search penalizes log-probabilities, as transformers does
            scores[beams.rows] = log_probs[beams.rows, :vocab_size]
        if biases := parts.biases:
            cells = biases.rows * vocab_size + biases.token_ids
            scores.view(-1).index_add_(0, cells, biases.amounts)
        if parts.penalties:
            self._kernels.penalize(scores, self._counts.penalty_input(parts.penalties))
        if forced := parts.forced:
            scores.index_fill_(0, forced.rows, -torch.inf)
            scores.view(-1).index_fill_(0, forced.rows * vocab_size + forced.token_ids, 0)
        if beams and (rows := beams.renormalized_rows) is not None:
            scores[rows] = scores[rows].log_softmax(-1)
        if masks := parts.masks:
            bans = embedding(masks.bits.int(), self._bans).flatten(1)
            scores.index_add_(0, masks.rows, bans[:, :vocab_size])
