"""The one linear layer that replaces transformers' own, whatever the format of its weights."""

from itertools import accumulate
from typing import Any

import torch
from accelerate.hooks import add_hook_to_module
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..kernels.reference.matrix import FloatMatrix, Matrix, frozen
from .lora import LayerLoras, loras_of


class Linear(nn.Module):
    """x @ matrix.T + bias, computed in `dtype`. The matrix decides how weights are stored."""

    def __init__(
        self,
        matrix: Matrix,
        bias: Tensor | None,
        dtype: torch.dtype,
        loras: LayerLoras | None = None,
    ) -> None:
        super().__init__()
        self.matrix = matrix
        self.dtype = dtype
        self.loras = loras
        self.bias = None if bias is None else frozen(bias.to(dtype))

    @property
    def weight(self) -> Tensor:
        """For model code that reads a layer's weight. Most of it asks only for the dtype."""
        return self.matrix.dense(self.dtype)

    def forward(self, x: Tensor) -> Tensor:
        y = self.matrix.forward(x.to(self.dtype), self.bias)
        return self.loras.add(x, y) if self.loras else y


def is_stock_linear(module: Any) -> bool:
    """By exact type: a subclass, such as a router or a bitsandbytes layer, does other work."""
    return type(module) in (nn.Linear, Conv1D)


def is_linear(module: Any) -> bool:
    return is_stock_linear(module) or type(module) is Linear


def matrix_of(layer: nn.Module, weight: Tensor) -> Tensor:
    """A stock layer's weight as [outputs, inputs]. GPT-2's Conv1D stores the transpose."""
    return weight.T if type(layer) is Conv1D else weight


def as_linear(module: Any, dtype: torch.dtype | None = None) -> Linear:
    """A Linear that shares the module's weights."""
    if isinstance(module, Linear):
        return module
    weight = matrix_of(module, module.weight)
    return Linear(FloatMatrix(weight), module.bias, dtype or weight.dtype, loras_of(module))


def with_hook_of(old: nn.Module, new: nn.Module) -> nn.Module:
    """Hand on the hook by which accelerate moves a layer's inputs to its device."""
    if new is not old and hasattr(old, "_hf_hook"):
        add_hook_to_module(new, old._hf_hook)
        drop_hook(old)
    return new


def drop_hook(module: nn.Module) -> None:
    """A hooked module refers to itself, so its weights would stay until a full collection."""
    if vars(module).pop("_hf_hook", None):
        del module.forward
        del module._old_forward


def can_merge(*modules: Any) -> bool:
    """Whether these are linear layers whose stored tensors differ only in their outputs."""
    if not all(map(is_linear, modules)):
        return False
    return len({as_linear(module).matrix.layout() for module in modules}) == 1


def merge(*modules: Any) -> Linear:
    """One layer that gives the outputs of these side by side."""
    layers = [as_linear(module) for module in modules]
    first = layers[0]
    tensors = {
        name: _join([layer.matrix.get_parameter(name) for layer in layers])
        for name, _ in first.matrix.named_parameters()
    }
    matrix = first.matrix.with_rows(tensors)
    bias = None
    if any(layer.bias is not None for layer in layers):
        zeros = next(matrix.parameters()).new_zeros(1, dtype=first.dtype)
        bias = torch.cat(
            [zeros.expand(x.matrix.outputs) if x.bias is None else x.bias for x in layers]
        )
    return Linear(matrix, bias, first.dtype, _merge_loras(layers))


def _merge_loras(layers: list[Linear]) -> LayerLoras | None:
    merged = None
    start = 0
    for layer in layers:
        if layer.loras:
            merged = merged or LayerLoras({}, layer.loras.kernels)
            merged.parts |= {start + offset: part for offset, part in layer.loras.parts.items()}
        start += layer.matrix.outputs
    return merged


def _join(parts: list[Tensor]) -> Tensor:
    """The parts become views of the result, so the old layers still work and take no memory."""
    whole = torch.cat(parts)
    for part, end in zip(parts, accumulate(map(len, parts)), strict=True):
        part.data = whole[end - len(part) : end]
    return whole
