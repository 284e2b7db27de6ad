"""A mixture's experts as one Linear for each matrix, so that they use its formats and kernels."""

import copy
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.reference.matrix import Matrix, frozen
from ..kernels.reference.stack import Stack
from .expert_stacks import expert_weights, stack_names
from .linear import Linear, drop_hook

_by_id: "weakref.WeakValueDictionary[int, Experts]" = weakref.WeakValueDictionary()


class StackedLinears(nn.Module):
    """The same Linear of every expert, for a kernel that chooses among them on the device."""

    def __init__(self, stack: Stack, layers: Any) -> None:
        super().__init__()
        self.stack = stack
        self.dtype = layers[0].dtype
        has_bias = layers[0].bias is not None
        self.bias = frozen(torch.stack([layer.bias for layer in layers])) if has_bias else None

    def split(self) -> nn.ModuleList:
        return _linears(self.stack.unpack(), self.bias, self.dtype)


class Experts(nn.Module):
    """Each step reads only the experts that its tokens chose.

    It finds them out on the host, unless `stack` has given them to a kernel.
    """

    up: Any  # these two are both lists of Linear, or both StackedLinears
    down: Any

    def __init__(self, stock: Any, matrices: dict[str, list[Matrix]], dtype: torch.dtype) -> None:
        """`matrices` replace the stacks of `stock`, by name. It gives the biases and the gating."""
        super().__init__()

        def layers(name: str) -> nn.ModuleList:
            biases = getattr(stock, f"{name}_bias") if stock.has_bias else None
            return _linears(matrices[name], biases, dtype)

        self.up, self.down = map(layers, stack_names(stock))
        shell = copy.copy(stock)  # for its method, without keeping its weights alive
        shell._parameters = {}
        drop_hook(shell)
        self._activate: Callable[[Tensor], Tensor] = (
            shell._apply_gate if stock.has_gate else shell.act_fn.forward
        )
        _by_id[id(self)] = self

    @property
    def is_stacked(self) -> bool:
        return isinstance(self.up, StackedLinears)

    def stack(self, kernel: Callable[[list[Matrix], torch.dtype], Stack | None]) -> None:
        """Nothing changes unless the kernel covers both matrices."""
        up, down = (
            kernel([layer.matrix for layer in layers], layers[0].dtype)
            for layers in (self.up, self.down)
        )
        if up and down:
            self.up = StackedLinears(up, self.up)
            self.down = StackedLinears(down, self.down)

    def unstack(self) -> None:
        if self.is_stacked:
            self.up = self.up.split()
            self.down = self.down.split()

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """hidden_states is [T, hidden], and the router's choices and their weights are [T, k]."""
        if self.is_stacked:
            return self._on_device(hidden_states, top_k_index, top_k_weights)
        outputs: Tensor = _run_experts(hidden_states, top_k_index, id(self))
        return (outputs * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)

    def _on_device(self, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        up: Stack = self.up.stack
        down: Stack = self.down.stack
        routes = up.route(choices)
        hidden = self._activate(up.forward(x.to(self.up.dtype), self.up.bias, routes))
        return down.mix(down.forward(hidden, self.down.bias, routes), weights, routes).to(x.dtype)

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


def _linears(matrices: list[Matrix], biases: Tensor | None, dtype: torch.dtype) -> nn.ModuleList:
    return nn.ModuleList(
        Linear(matrix, None if biases is None else biases[i].detach(), dtype)
        for i, matrix in enumerate(matrices)
    )


@torch.library.custom_op("triton_lm::run_experts", mutates_args=())
def _run_experts(x: Tensor, choices: Tensor, module_id: int) -> Tensor:
    """As one operator, a tape calls it anew in each replay, and records none of its decisions."""
    return _by_id[module_id].run(x, choices)


def is_mixture(model: nn.Module) -> bool:
    return bool(expert_weights(model) or experts_of(model))


def experts_of(model: nn.Module) -> list[Experts]:
    return [module for module in model.modules() if isinstance(module, Experts)]
