"""The sampler's operations, with the reference's signatures."""

import torch
from torch import Tensor

from ..reference.sampling import DrawInput
from .library import Kernel, address, call, dense


def best(scores: Tensor) -> tuple[Tensor, Tensor]:
    """numpy's search uses vector instructions, and torch's does not."""
    # With no rows, numpy's own array would have the stride 0, which torch cannot view as bytes.
    token_ids = torch.empty(len(scores), dtype=torch.int64)
    scores.numpy().argmax(-1, out=token_ids.numpy())
    return scores.gather(1, token_ids[:, None])[:, 0], token_ids


def draw(scores: Tensor, draws: DrawInput) -> Tensor:
    count = len(draws.rows)
    scores = dense(scores, scores.shape[1])
    rows, seeds = (column.long().contiguous() for column in draws[:2])
    settings = [dense(column, count) for column in draws[2:]]
    token_ids = torch.empty_like(rows)
    arrays = map(address, (rows, seeds, *settings, token_ids))
    call(Kernel.DRAW, address(scores), scores.shape[1], *arrays, count)
    return token_ids
