"""Sends RMSNorm and LayerNorm to the kernel table."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.reference.matrix import frozen
from ..kernels.table import Kernels
from ..layers.edits import Edits, submodules
from ..layers.stages import device_of
from ..loading.loaded import LoadedModel
from .probe import computes


class Norm(nn.Module):
    """A LayerNorm if `centered`, and otherwise an RMSNorm."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, epsilon: float, centered: bool, kernels: Kernels
    ) -> None:
        super().__init__()
        self.weight = frozen(weight)
        self.bias = None if bias is None else frozen(bias)
        self._epsilon = epsilon
        self._centered = centered
        self._kernels = kernels
        self._held: list[tuple[Tensor, Tensor]] = []  # the last sum from `add`, and its norm

    def add(self, x: Tensor, addend: Tensor) -> Tensor:
        """x + addend. The same launch computes the sum's norm, which the next call returns."""
        self._held[:] = [self._norm(x, addend)]
        return self._held[0][0]

    def forward(self, x: Tensor) -> Tensor:
        if self._held and (held := self._held.pop())[0] is x:
            return held[1]
        return self._norm(x, None)[1]

    def _norm(self, x: Tensor, addend: Tensor | None) -> tuple[Tensor, Tensor]:
        return self._kernels.norm(x, addend, self.weight, self.bias, self._epsilon, self._centered)


def fuse_norms(loaded: LoadedModel, edits: Edits) -> None:
    for parent, name, module in submodules(loaded.model):
        norms = _candidates(module, loaded)
        fitting = [
            norm
            for norm in norms
            if computes(module, norm, len(norm.weight), loaded, norm.weight.device)
        ]
        if fitting:  # in bf16, large weights can let a norm pass with and without Gemma's added 1
            edits.set(parent, name, min(fitting, key=partial(_distance, module, loaded)))


def _distance(module: Any, loaded: LoadedModel, norm: Norm) -> float:
    x = torch.linspace(-1, 2, len(norm.weight))[None].to(norm.weight.device, loaded.dtype)
    return float((norm(x) - module(x)).float().norm())


def _candidates(module: Any, loaded: LoadedModel) -> Iterator[Norm]:
    is_layer_norm = type(module) is nn.LayerNorm
    if not (is_layer_norm or type(module).__name__.endswith("RMSNorm")) or not device_of(module):
        return
    stored = getattr(module, "weight", None)
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if stored is None or (stored.ndim, stored.dtype) != (1, loaded.dtype) or epsilon is None:
        return
    bias = module.bias if is_layer_norm else None
    yield Norm(stored.detach().clone(), bias, epsilon, is_layer_norm, loaded.kernels)
    if not is_layer_norm:
        # Gemma stores weight - 1. Half precision would round the sum, so that is kept in fp32.
        yield Norm(stored.detach().float() + 1, None, epsilon, False, loaded.kernels)
