"""Splits a mixture's stacks of experts into linear layers."""

from ..kernels.reference.matrix import FloatMatrix, Matrix
from ..layers.edits import Edits, submodules
from ..layers.expert_stacks import matrices_of, stack_names
from ..layers.experts import Experts
from ..loading.loaded import LoadedModel


def split_experts(loaded: LoadedModel, edits: Edits) -> None:
    """For the CPU's kernels. A GPU multiplies stacks of floats faster, in one launch."""
    for parent, name, module in submodules(loaded.model) if loaded.device.type == "cpu" else ():
        if names := stack_names(module):
            matrices: dict[str, list[Matrix]] = {
                stack: [*map(FloatMatrix, matrices_of(module, getattr(module, stack).detach()))]
                for stack in names
            }
            edits.set(parent, name, Experts(module, matrices, loaded.dtype))
