"""The operations on a step's [rows, vocab] fp32 scores. None reads a value from a GPU."""

from typing import NamedTuple

import torch
from torch import Tensor

# The constants of SplitMix64, a counter-based generator, as signed 64-bit integers.
INCREMENT, FIRST_FACTOR, SECOND_FACTOR = (
    constant - 2**64 for constant in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


class PenaltyInput(NamedTuple):
    rows: Tensor  # [P] of the scores
    table_rows: Tensor  # [P] of the two tables
    seen: Tensor  # [sequences, vocab] whether the prompt or the output has the token
    counts: Tensor  # [sequences, vocab] how often the output has it
    repetition: Tensor  # [P]
    presence: Tensor  # [P]
    frequency: Tensor  # [P]


class DrawInput(NamedTuple):
    """Each is [D]. A top_k or min_p of 0 is off, as is a top_p of 1."""

    rows: Tensor
    seeds: Tensor
    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor


def penalize(scores: Tensor, penalties: PenaltyInput) -> None:
    """In place: transformers' repetition penalty, then OpenAI's presence and frequency ones."""
    rows = scores.index_select(0, penalties.rows)
    # Only on a CPU is it free to look whether a penalty is in use.
    if not scores.is_cpu or (penalties.repetition != 1).any():
        factor = penalties.repetition[:, None]
        penalized = rows.clamp(max=0).mul_(factor).addcdiv_(rows.clamp(min=0), factor)
        torch.where(penalties.seen.index_select(0, penalties.table_rows), penalized, rows, out=rows)
    if not scores.is_cpu or penalties.presence.any() or penalties.frequency.any():
        counts = penalties.counts.index_select(0, penalties.table_rows)
        presence = counts.sign().mul_(penalties.presence[:, None])
        rows -= presence.addcmul_(counts, penalties.frequency[:, None])
    scores.index_copy_(0, penalties.rows, rows)


def best(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's highest score, and the first token that has it."""
    return scores.max(-1)


def draw(scores: Tensor, draws: DrawInput) -> Tensor:
    """One token [D] for each row. A row's noise depends on its seed and on nothing in the batch."""
    kept = keep_likely(scores[draws.rows] / draws.temperature[:, None], draws)
    return gumbel_max(kept, uniform(draws.seeds, scores.shape[1]))


def keep_likely(scores: Tensor, draws: DrawInput) -> Tensor:
    """Top-k, then top-p, then min-p, as in transformers. Tokens that tie stay together."""
    ordered, k = scores.sort(descending=True).values, draws.top_k.long()[:, None]
    kth = ordered.gather(1, (k - 1) % scores.shape[1])
    ordered = ordered.masked_fill(ordered < kth, -torch.inf)
    # Where the probabilities first add up to top_p, or else their end.
    last = (ordered.softmax(-1).cumsum(-1) < draws.top_p[:, None]).sum(-1, keepdim=True)
    nucleus = ordered.gather(1, last.clamp(max=ordered.shape[1] - 1))
    floor = torch.where(draws.top_p[:, None] < 1, nucleus.maximum(kth), kth)
    floor = floor.maximum(ordered[:, :1] + draws.min_p[:, None].log())
    return scores.masked_fill(scores < floor, -torch.inf)


def uniform(seeds: Tensor, count: int) -> Tensor:
    """[seeds, count] in [0, 1): the top 24 bits of SplitMix64's first outputs for each seed."""

    def shifted(bits: Tensor, by: int) -> Tensor:  # torch's own shift would copy the sign
        return (bits >> by) & ((1 << 64 - by) - 1)

    bits = seeds[:, None] + torch.arange(1, count + 1, device=seeds.device) * INCREMENT
    bits = (bits ^ shifted(bits, 30)) * FIRST_FACTOR
    bits = (bits ^ shifted(bits, 27)) * SECOND_FACTOR
    return shifted(bits, 40).div(2**24)  # its last step changes only the lower bits


def gumbel_max(scores: Tensor, noise: Tensor) -> Tensor:
    """Draws from the softmax of each row, given uniform noise, which it overwrites."""
    return (scores - noise.clamp_(1e-20, 1 - 2**-24).log_().neg_().log_()).argmax(-1)
