"""Finds out what a module computes by running it, since its name proves nothing."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..loading.loaded import LoadedModel


def computes(
    module: Any,
    formula: Callable[..., Tensor],
    width: int,
    loaded: LoadedModel,
    device: torch.device | None = None,
) -> bool:
    """Whether a module is this formula, on inputs small and large enough to show clamps.

    `device` is that of its weights, which in a split model need not be the first.
    """
    if len(inspect.signature(getattr(module, "forward", module)).parameters) != 1:
        return False
    return loaded.findings.answer(
        partial(_agree, module, formula, width, device or loaded.device, loaded.dtype)
    )


def _agree(
    module: Any,
    formula: Callable[..., Tensor],
    width: int,
    device: torch.device,
    dtype: torch.dtype,
) -> bool:
    x = torch.randn(1, 3, width, generator=torch.Generator().manual_seed(0))
    x = (x * torch.tensor([0.003, 1, 30])[:, None]).to(device, dtype)
    try:
        expected = module(x.clone()).float()
        got = formula(x).float()
    except (RuntimeError, AttributeError, TypeError, ValueError):
        return False
    finite = expected.isfinite()
    if got.shape != expected.shape or not finite[0, 0].all():
        return False
    largest = expected.where(finite, 0).abs().amax(-1, keepdim=True)
    close = (got - expected).abs() <= max(1e-5, 4 * torch.finfo(x.dtype).eps) * largest
    # In fp16 the large inputs may overflow. They must then do so in both.
    return bool(close.where(finite, ~got.isfinite()).all())
