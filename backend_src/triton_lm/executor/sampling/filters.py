"""Top-k, top-p and min-p on [rows, vocab] scores, each row with its own setting."""

import torch
from torch import Tensor

_LIKELY = 512  # nearly every nucleus lies within this many tokens


def top_k(scores: Tensor, k: Tensor, largest: int) -> Tensor:
    """k [rows] is 0 for off, and at most `largest`."""
    kth = scores.topk(largest).values.gather(1, (k[:, None] - 1).clamp(min=0))
    return scores.masked_fill((scores < kth) & (k[:, None] > 0), -torch.inf)


def top_p(scores: Tensor, p: Tensor) -> Tensor:
    """Keep the fewest best tokens whose mass reaches p [rows]. 1 is off."""
    probs, p = scores.softmax(-1), p[:, None]
    if scores.is_cpu and scores.shape[1] > _LIKELY:  # here a host read is free and a sort is not
        floor, reached = _nucleus_floor(probs.topk(_LIKELY).values, p)
        wide = (~reached & (p < 1))[:, 0]
        if wide.any():
            floor[wide] = _nucleus_floor(probs[wide].sort(descending=True).values, p[wide])[0]
    else:
        floor = _nucleus_floor(probs.sort(descending=True).values, p)[0]
    return scores.masked_fill((probs < floor) & (p < 1), -torch.inf)


def _nucleus_floor(ordered: Tensor, p: Tensor) -> tuple[Tensor, Tensor]:
    """The least probability in each nucleus, and whether `ordered` was long enough to find it."""
    short = ordered.cumsum(-1) < p
    last = short.sum(-1, keepdim=True).clamp(max=ordered.shape[1] - 1)
    return ordered.gather(1, last), ~short[:, -1:]


def min_p(scores: Tensor, p: Tensor) -> Tensor:
    """Keep tokens at least p [rows] times as likely as the best. 0 is off."""
    return scores.masked_fill(scores < scores.amax(-1, keepdim=True) + p[:, None].log(), -torch.inf)
