"""Fusions of the parts around a recurrent mixer's state."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate, pairwise, product
from typing import Any

from torch import Tensor, nn

from ..kernels.reference.matrix import frozen
from ..kernels.states import Gating
from ..kernels.table import Kernels
from ..layers.edits import Edits, submodules
from ..layers.linear import as_linear, can_merge, merge
from ..layers.stages import device_of
from ..loading.loaded import LoadedModel
from .probe import computes
from .projections import Columns, SharedLinear

_INPUT_PROJECTIONS = "in_proj_"  # how their names begin, where a mixer has several


class GatedNorm(nn.Module):
    def __init__(self, weight: Tensor, gating: Gating, kernels: Kernels) -> None:
        super().__init__()
        self.weight = frozen(weight)
        self._gating = gating
        self._kernels = kernels

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return self._kernels.gated_norm(x, gate, self.weight, self._gating)


def fuse_gated_norms(loaded: LoadedModel, edits: Edits) -> None:
    for parent, name, module in submodules(loaded.model):
        for norm in _candidates(module, loaded):
            if _agree(module, norm, loaded):
                edits.set(parent, name, norm)
                break


def _candidates(module: Any, loaded: LoadedModel) -> Iterator[GatedNorm]:
    if not type(module).__name__.endswith("RMSNormGated"):
        return  # first, since a linear layer of ours converts its whole matrix to give `weight`
    weight = getattr(module, "weight", None)
    epsilon = getattr(module, "variance_epsilon", None)
    if weight is None or epsilon is None or not device_of(module):
        return
    group_size = getattr(module, "group_size", len(weight) // getattr(module, "n_groups", 1))
    for is_before_norm, is_silu in product((False, True), repeat=2):
        gating = Gating(group_size, float(epsilon), is_before_norm, is_silu)
        yield GatedNorm(weight.detach().clone(), gating, loaded.kernels)


def _agree(module: nn.Module, norm: GatedNorm, loaded: LoadedModel) -> bool:
    def with_gate(function: nn.Module, x: Tensor) -> Any:
        return function(x, x.flip(-1))

    stock, ours = partial(with_gate, module), partial(with_gate, norm)
    return computes(stock, ours, len(norm.weight), loaded, norm.weight.device)


def merge_mixer_inputs(loaded: LoadedModel, edits: Edits) -> None:
    """Compute all of a mixer's input projections in one product. Qwen 3.5 has four."""
    for module in list(loaded.model.modules()):
        children = module.named_children()
        parts = {name: part for name, part in children if name.startswith(_INPUT_PROJECTIONS)}
        if len(parts) > 1 and device_of(module) and can_merge(*parts.values()):
            shared = SharedLinear(merge(*parts.values()), len(parts))
            sizes = (as_linear(part).matrix.outputs for part in parts.values())
            bounds = pairwise(accumulate(sizes, initial=0))
            for name, (start, end) in zip(parts, bounds, strict=True):
                edits.set(module, name, Columns(shared, slice(start, end)))
