"""Rounds a mixture's experts to int8, since the other quantizers see only linear layers."""

import logging
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.hooks import RemovableHandle

from ..kernels.reference.matrix import Matrix, frozen
from ..layers.edits import submodules
from ..layers.expert_stacks import expert_weights
from ..layers.experts import Experts, matrices_of, stack_names
from ..layers.linear import with_hook_of
from .int8 import quantize_matrix

log = logging.getLogger("triton_lm")


class ExpertQuantizer:
    def __init__(self) -> None:
        self._done: defaultdict[nn.Module, dict[str, list[Matrix]]] = defaultdict(dict)

    def while_reading(self) -> RemovableHandle:
        """Inside, each stack is quantized as from_pretrained sets it, so only one is ever whole."""

        def replace(module: nn.Module, name: str, stack: nn.Parameter) -> nn.Parameter | None:
            if stack.is_meta or name not in stack_names(module) or name in self._done[module]:
                return None
            self._quantize(module, name, stack)
            empty = frozen(stack.new_empty((0, *stack.shape[1:])))
            vars(empty).update(vars(stack))  # transformers marks the weights that it has loaded
            return empty

        return register_module_parameter_registration_hook(replace)  # type: ignore[arg-type]

    def finish(self, model: nn.Module, dtype: torch.dtype) -> None:
        """Quantize the stacks that are left, and put the experts in the model."""
        for parent, name, module in submodules(model):
            stacks = {each: getattr(module, each) for each in stack_names(module)}
            if stacks and not any(stack.is_meta for stack in stacks.values()):
                for each in stacks.keys() - self._done[module].keys():
                    self._quantize(module, each, stacks[each])
                experts = Experts(module, self._done.pop(module), dtype)
                setattr(parent, name, with_hook_of(module, experts))
        if expert_weights(model):
            log.warning("experts that are offloaded, or of a class of their own, stay unquantized")

    def _quantize(self, module: Any, name: str, stack: Tensor) -> None:
        self._done[module][name] = [*map(quantize_matrix, matrices_of(module, stack.detach()))]
