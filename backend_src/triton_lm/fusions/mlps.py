"""Fusions of a layer's MLP."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from transformers import activations

from ..kernels.reference.matrix import FloatMatrix, Matrix
from ..kernels.table import Kernels
from ..layers.collectives import Summed
from ..layers.edits import Edits, submodules
from ..layers.expert_stacks import matrices_of, stack_names
from ..layers.experts import Experts
from ..layers.linear import Linear, as_linear, can_merge, is_linear, merge
from ..layers.stages import device_of
from ..loading.loaded import LoadedModel
from .probe import computes

_GELU_USES_TANH: dict[type, bool] = {
    activations.GELUActivation: False,
    activations.GELUTanh: True,
    activations.NewGELUActivation: True,
    activations.FastGELUActivation: True,
}


class GatedMlp(nn.Module):
    """down(activation(gate(x)) * up(x)), with gate and up as one product."""

    def __init__(
        self, gate_up: Linear, down: nn.Module, gating: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__()
        self.gate_up = gate_up
        self.down = down
        self._gating = gating

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.down.forward(self._gating(self.gate_up.forward(x)))
        return y


def fuse_mlps(loaded: LoadedModel, edits: Edits) -> None:
    for parent, name, module in submodules(loaded.model):
        if fused := _gated_mlp(module, loaded):
            edits.set(parent, name, fused)


def _gated_mlp(module: Any, loaded: LoadedModel) -> GatedMlp | None:
    if dict(module.named_children()).keys() != {"gate_proj", "up_proj", "down_proj", "act_fn"}:
        return None
    gate, up, down, act = attrgetter("gate_proj", "up_proj", "down_proj", "act_fn")(module)
    device = device_of(module)
    if not (device and can_merge(gate, up) and (is_linear(down) or isinstance(down, Summed))):
        return None
    matrix = as_linear(gate).matrix
    if not computes(module, lambda x: down(act(gate(x)) * up(x)), matrix.inputs, loaded, device):
        return None
    is_silu = computes(act, functional.silu, matrix.outputs, loaded, device)
    size = matrix.outputs
    kernels = loaded.kernels

    def gating(x: Tensor) -> Tensor:
        return kernels.silu_gate(x) if is_silu else act(x[..., :size]) * x[..., size:]

    return GatedMlp(merge(gate, up), as_linear(down) if is_linear(down) else down, gating)


def split_experts(loaded: LoadedModel, edits: Edits) -> None:
    """Make each expert's matrices linear layers, which the kernels can then multiply."""
    for parent, name, module in submodules(loaded.model):
        if loaded.platform.splits_experts and stack_names(module) and device_of(module):
            matrices: dict[str, list[Matrix]] = {
                stack: [*map(FloatMatrix, matrices_of(module, getattr(module, stack).detach()))]
                for stack in stack_names(module)
            }
            edits.set(parent, name, Experts(module, matrices, loaded.dtype))


def fuse_gelus(loaded: LoadedModel, edits: Edits) -> None:
    """Send each GELU to the kernel table. transformers spells out GPT-2's in eight operations."""
    for module in loaded.model.modules():
        uses_tanh = _GELU_USES_TANH.get(type(module))
        if uses_tanh is not None:
            edits.set(module, "forward", partial(_gelu, loaded.kernels, uses_tanh))


def _gelu(kernels: Kernels, uses_tanh: bool, x: Tensor) -> Tensor:
    return kernels.gelu(x, uses_tanh)
