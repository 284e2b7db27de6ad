"""A mixture's experts as one Linear for each matrix, so that they use its formats and kernels."""

import copy
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.reference.matrix import Matrix
from .expert_stacks import expert_weights, stack_names
from .linear import Linear

_by_id: "weakref.WeakValueDictionary[int, Experts]" = weakref.WeakValueDictionary()


class Experts(nn.Module):
    """Each step reads only the experts that its tokens chose, which it finds out on the host."""

    def __init__(self, stock: Any, matrices: dict[str, list[Matrix]], dtype: torch.dtype) -> None:
        """`matrices` replace the stacks of `stock`, by name. It gives the biases and the gating."""
        super().__init__()

        def layers(name: str) -> nn.ModuleList:
            biases = getattr(stock, f"{name}_bias") if stock.has_bias else None
            return nn.ModuleList(
                Linear(matrix, None if biases is None else biases[i].detach(), dtype)
                for i, matrix in enumerate(matrices[name])
            )

        self.up, self.down = map(layers, stack_names(stock))
        shell = copy.copy(stock)  # for its method, without keeping its weights alive
        shell._parameters = {}
        self._activate: Callable[[Tensor], Tensor] = (
            shell._apply_gate if stock.has_gate else shell.act_fn.forward
        )
        _by_id[id(self)] = self

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """hidden_states is [T, hidden], and the router's choices and their weights are [T, k]."""
        outputs: Tensor = _run_experts(hidden_states, top_k_index, id(self))
        return (outputs * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)

    def run(self, x: Tensor, choices: Tensor) -> Tensor:
        """[T, k, hidden]: what each token's chosen experts give."""
        experts, order = choices.flatten().sort()
        used, counts = (part.tolist() for part in experts.unique_consecutive(return_counts=True))
        if used and used[-1] == len(self.up):  # that index stands for another rank's experts
            used.pop()
            order = order[: -counts.pop()]

        def through(layers: nn.ModuleList, rows: Tensor) -> Tensor:
            parts = zip(used, rows.split(counts), strict=True)
            return torch.cat([layers[expert].forward(part) for expert, part in parts])

        results = x.new_zeros((choices.numel(), x.shape[1]))
        if used:
            hidden = self._activate(through(self.up, x[order // choices.shape[1]]))
            results[order] = through(self.down, hidden).to(x.dtype)
        return results.view(*choices.shape, -1)


@torch.library.custom_op("triton_lm::run_experts", mutates_args=())
def _run_experts(x: Tensor, choices: Tensor, module_id: int) -> Tensor:
    """As one operator, a tape calls it anew in each replay, and records none of its decisions."""
    return _by_id[module_id].run(x, choices)


def is_mixture(model: nn.Module) -> bool:
    return bool(expert_weights(model)) or has_split_experts(model)


def has_split_experts(model: nn.Module) -> bool:
    return any(isinstance(module, Experts) for module in model.modules())
