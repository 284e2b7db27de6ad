"""Turns a model's linear layers into int8: from floats, or from bitsandbytes' codes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ..kernels.reference.matrix import INT8_GROUP, Int8Matrix
from ..layers.edits import submodules
from ..layers.linear import Linear, as_linear, is_stock_linear, with_hook_of

_AT_ONCE = 1 << 20  # this many weights, to bound the fp32 scratch memory
# LLM.int8 also rounds its activations, which moves a product by about 1%.
_LLM_INT8_TOLERANCE = 0.05


def quantize(module: Any, dtype: torch.dtype | None = None, group: int = INT8_GROUP) -> Linear:
    weight = as_linear(module).weight.detach()
    return Linear(quantize_matrix(weight, group), module.bias, dtype or weight.dtype)


def quantize_matrix(weight: Tensor, group: int = INT8_GROUP) -> Int8Matrix:
    """Rounds with one scale for each `group` inputs of each output."""
    outputs, inputs = weight.shape
    groups = -(-inputs // group)
    codes = weight.new_empty((outputs, groups, group), dtype=torch.int8)
    scales = weight.new_empty(
        (outputs, groups, 1), dtype=torch.float32 if group == inputs else None
    )
    height = max(1, _AT_ONCE // inputs)
    for rows in (slice(start, start + height) for start in range(0, outputs, height)):
        part = pad(weight[rows].float(), (0, -inputs % group)).unflatten(1, (groups, -1))
        scales[rows] = part.abs().amax(2, keepdim=True) / 127
        codes[rows] = (part / scales[rows]).nan_to_num(0).round().clamp(-127, 127)
    return Int8Matrix(codes, scales, inputs)


def quantize_remaining(model: nn.Module, dtype: torch.dtype) -> None:
    """Quantize the linear layers that are still floats. Offloaded ones stay as they are."""
    _replace(
        model,
        lambda layer: is_stock_linear(layer) and not layer.weight.is_meta,
        # transformers keeps some layers in fp32, such as those of T5 that overflow fp16.
        lambda layer: quantize(layer, torch.promote_types(layer.weight.dtype, dtype)),
    )


def quantize_by_rows(model: Any, dtype: torch.dtype) -> None:
    """What bitsandbytes would give: a scale for each row, and an output layer of floats."""
    head = model.get_output_embeddings()
    _replace(
        model,
        lambda layer: is_stock_linear(layer) and layer is not head,
        lambda layer: quantize(layer, dtype, as_linear(layer).matrix.inputs),
    )


def is_llm_int8(module: Any) -> bool:
    """By name, since importing bitsandbytes takes seconds. PEFT has a wrapper of the same name."""
    kind = f"{type(module).__module__}.{type(module).__name__}"
    return kind == "bitsandbytes.nn.modules.Linear8bitLt" and module.weight.dtype == torch.int8


def adopt_bitsandbytes(model: nn.Module, dtype: torch.dtype) -> None:
    """Multiply bitsandbytes' codes and row scales by float activations.

    LLM.int8 chooses which activations to round by looking at the whole batch, so one request
    moves another's logits. It also reads that choice on the host, which rules out graphs.
    """

    def adopt(layer: Any) -> Linear:
        # Each row's largest weight. The first forward moves it from the weight to the state.
        maxima = layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB
        codes, scales = layer.weight.data, maxima.float()[:, None, None] / 127
        ours = Linear(Int8Matrix(codes[:, None], scales, codes.shape[1]), layer.bias, dtype)
        x = torch.randn(2, codes.shape[1], generator=torch.Generator().manual_seed(0))
        x = x.to(codes.device, dtype)
        expected, got = layer(x).float(), ours(x).float()
        if not (got - expected).norm() <= _LLM_INT8_TOLERANCE * expected.norm():
            raise ValueError("a layer's codes and scales do not give bitsandbytes' product")
        return ours

    _replace(model, is_llm_int8, adopt)


def _replace(
    model: nn.Module, wanted: Callable[[Any], bool], convert: Callable[[Any], nn.Module]
) -> None:
    """One layer at a time, so that each old weight is freed before the next is converted."""
    for parent, name, old in submodules(model):
        if wanted(old):
            setattr(parent, name, with_hook_of(old, convert(old)))
