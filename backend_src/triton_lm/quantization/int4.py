"""Chooses 4-bit integer codes, with a scale and a zero for each group, from the weights alone.

What counts is the error of a layer's outputs, and a few inputs are far larger than the rest.
Without calibration text, the weights themselves tell which errors cost most. The constants were
tuned on SmolLM2-1.7B.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

# Into how many steps a group's range may be cut. Beyond 15, its extremes are clipped.
_STEP_COUNTS = (13, 14, 15, 16, 17)
_OUTLIER_COST = 0.02  # an error costs double in a weight of 2.7 times its row's RMS
_PRIOR_ROWS = 4  # of average weights, so that a few rows that happen to be small count for little


def column_costs(parts: Iterable[Tensor]) -> Tensor:
    """[groups, size]: what an error costs in each column, from parts [rows, groups, size].

    Training leaves a large input with a column of unusual weights. Most often they are tiny, as in
    attention's values, and rounding would lose them. In queries and keys they may be large.
    """
    energy: Tensor | float = _PRIOR_ROWS
    for groups in parts:
        energy += _relative_squares(groups).sum(0)
    assert isinstance(energy, Tensor)
    energy /= energy.mean()
    return energy + energy**-3


def round_groups(
    groups: Tensor, costs: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """Tries several grids on each of fp32 [rows, groups, size], and keeps the one that costs least.

    Returns the codes, from -8 to 7, and the scales and zeros as [rows, groups, 1].
    """
    costs = _relative_squares(groups).square_().mul_(_OUTLIER_COST).add_(1).mul_(costs)
    low = groups.amin(2, keepdim=True).clamp(max=0)
    high = groups.amax(2, keepdim=True).clamp(min=0)

    # Each grid is centred on its group's range. These are [grids, rows, groups, 1].
    step_counts = torch.tensor(_STEP_COUNTS, device=groups.device)[:, None, None, None]
    scales = (high - low) / step_counts
    zeros = (-0.5 - (low + high) / 2 / scales).nan_to_num(0).round().clamp(-8, 7)
    steps = _nearest(groups, scales, zeros).sub_(zeros)

    # Weighted least squares gives the scale that suits a grid's codes best, and what that gains.
    weighted = steps * costs
    lengths = steps.mul_(weighted).sum(3, keepdim=True)
    overlaps = weighted.mul_(groups).sum(3, keepdim=True)
    scales = overlaps / lengths.clamp(min=1)
    best = (scales * overlaps).max(0, keepdim=True).indices

    scale = scales.gather(0, best)[0].to(dtype)
    zero = zeros.gather(0, best)[0]
    return _nearest(groups, scale, zero), scale, zero


def _relative_squares(groups: Tensor) -> Tensor:
    """Each weight's square over the mean square of its row. A row that has none gives zeros."""
    squares = groups.square()
    return squares.div_(squares.mean((1, 2), keepdim=True)).nan_to_num_(0, 0)


def _nearest(groups: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    return (groups / scales).nan_to_num_(0).round_().add_(zeros).clamp_(-8, 7)
