"""The draw on a CPU, where reading a value is free and sorting the vocabulary is not."""

import torch
from torch import Tensor

from ..reference.sampling import DrawInput, gumbel_max, last_of_nucleus

_LIKELY = 512  # nearly every nucleus lies within this many tokens


def draw(scores: Tensor, draws: DrawInput) -> Tensor:
    """The noise comes from torch's generator, so that a seed keeps its tokens across releases."""
    kept = keep_likely(scores[draws.rows] / draws.temperature[:, None], draws)
    noise, generator = torch.empty_like(kept), torch.Generator()
    for row, seed in zip(noise, draws.seeds.tolist(), strict=True):
        row.uniform_(generator=generator.manual_seed(seed))
    return gumbel_max(kept, noise)


def keep_likely(scores: Tensor, draws: DrawInput) -> Tensor:
    if largest := int(draws.top_k.max()):
        k = draws.top_k.long()[:, None]
        kth = scores.topk(largest).values.gather(1, (k - 1).clamp(min=0))
        scores = scores.masked_fill((scores < kth) & (k > 0), -torch.inf)
    if draws.top_p.min() < 1:
        scores = _top_p(scores, draws.top_p[:, None])
    if draws.min_p.any():
        floor = scores.amax(-1, keepdim=True) + draws.min_p[:, None].log()
        scores = scores.masked_fill(scores < floor, -torch.inf)
    return scores


def _top_p(scores: Tensor, p: Tensor) -> Tensor:
    probs = scores.softmax(-1)
    likely = probs.topk(min(_LIKELY, probs.shape[1])).values
    floor = likely.gather(1, last := last_of_nucleus(likely, p))
    if (wide := ((last == _LIKELY - 1) & (p < 1))[:, 0]).any():
        ordered = probs[wide].sort(descending=True).values
        floor[wide] = ordered.gather(1, last_of_nucleus(ordered, p[wide]))
    return scores.masked_fill((probs < floor) & (p < 1), -torch.inf)
