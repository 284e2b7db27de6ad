"""Checks the sampler's kernels, which the self-check cannot, as it sees only logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...kernels.reference.sampling import DrawInput, PenaltyInput
from ...loading.loaded import LoadedModel

_ROWS = 8


def _drawn(draw: Any, scores: Tensor) -> Tensor:
    rows = torch.arange(_ROWS, device=scores.device)
    top_k, top_p, min_p = (
        torch.where(rows & bit > 0, on, off).float()  # every combination of the three
        for bit, on, off in ((1, 5, 0), (2, 0.3, 1), (4, 0.2, 0))
    )
    temperature = torch.full_like(top_p, 1.3)
    token_ids: Tensor = draw(scores, DrawInput(rows, rows - 4, temperature, top_k, top_p, min_p))
    return token_ids


def _penalized(penalize: Any, scores: Tensor) -> Tensor:
    rows = torch.arange(_ROWS, device=scores.device)
    counts = scores.flip(1).round()
    amounts = (scores.new_full((_ROWS,), amount) for amount in (1.3, 0.2, -0.4))
    tables = counts >= 0, counts.clamp(min=0)
    result = scores.clone()
    penalize(result, PenaltyInput(rows, rows.flip(0), *tables, *amounts))
    return result


SAMPLER_KERNELS: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "best": lambda best, scores: torch.cat(best(scores.round())),
    "draw": _drawn,
    "penalize": _penalized,
}


def require_like_reference(loaded: LoadedModel, name: str, kernel: Any, vocab_size: int) -> None:
    """On random scores. That also compiles the kernel's one variant."""
    scores = torch.randn(_ROWS, vocab_size, generator=torch.Generator().manual_seed(0))
    scores = scores.to(loaded.device)
    run = SAMPLER_KERNELS[name]
    torch.testing.assert_close(run(kernel, scores), run(getattr(loaded.kernels, name), scores))
