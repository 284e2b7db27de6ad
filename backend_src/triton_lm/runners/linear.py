"""Linear layers: weight-only int8, and the fastest form of each on this machine."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad
from transformers.pytorch_utils import Conv1D

from ..cpu import library, ops

Function = Callable[[Tensor], Tensor]


class Replacement(nn.Module):
    """Stands where a module stood. Its empty `weight` answers models that ask for a dtype."""

    def __init__(self, function: Function, like: Tensor, nbytes: int = 0) -> None:
        super().__init__()
        self.function = function
        self.weight = nn.Parameter(like.new_empty(0), requires_grad=False)
        self.nbytes = nbytes  # of the weights that `function` holds

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def memory_footprint(model: Any) -> int:
    hidden = sum(each.nbytes for each in model.modules() if isinstance(each, Replacement))
    return int(model.get_memory_footprint()) + hidden


def _dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    return codes * scales.repeat_interleave(ops.INT8_GROUP, dim=1)[:, : codes.shape[1]]


class Int8Linear(nn.Module):
    """int8 weights with a scale per 64 inputs. Activations stay floats, so rows stay apart."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        inputs = weight.shape[1]
        groups = pad(weight.float(), (0, -inputs % ops.INT8_GROUP)).unflatten(
            1, (-1, ops.INT8_GROUP)
        )
        scales = (groups.abs().amax(2) / 127).to(weight.dtype)
        codes = (groups / scales[..., None]).nan_to_num(0).round().clamp(-127, 127)
        self.codes = nn.Buffer(codes.flatten(1)[:, :inputs].to(torch.int8))
        self.scales = nn.Buffer(scales)
        self.bias = bias

    @property
    def weight(self) -> Tensor:
        return _dequantize(self.codes, self.scales)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x.to(self.scales.dtype), self.weight, self.bias)


def is_linear(module: Any) -> bool:
    """By exact type: a subclass, such as a router or a bitsandbytes layer, does other work."""
    return type(module) in (nn.Linear, Conv1D, Int8Linear)


def _weight(module: Any) -> Tensor:
    """[outputs, inputs]. GPT-2's Conv1D stores the transpose."""
    weight: Tensor = module.weight.detach()
    return weight.T if type(module) is Conv1D else weight


def quantize(model: nn.Module) -> None:
    for name in [name for name, module in model.named_modules() if is_linear(module)]:
        module: Any = model.get_submodule(name)
        model.set_submodule(name, Int8Linear(_weight(module), module.bias))


def num_outputs(module: Any) -> int:
    return len(module.codes if type(module) is Int8Linear else _weight(module))


def product(*modules: Any) -> Replacement:
    """One matrix product that gives the outputs of these linear layers side by side."""

    def joined(tensors: list[Tensor]) -> Tensor:
        return tensors[0] if len(tensors) == 1 else torch.cat(tensors)

    int8 = type(modules[0]) is Int8Linear
    weight = joined([each.codes if int8 else _weight(each) for each in modules])
    scales = joined([each.scales for each in modules]) if int8 else None
    like = weight if scales is None else scales
    bias = None
    if any(each.bias is not None for each in modules):
        biases = [like.new_zeros(num_outputs(m)) if m.bias is None else m.bias for m in modules]
        bias = torch.cat(biases).detach()
    cpu_fp32 = like.is_cpu and like.dtype == torch.float32
    if cpu_fp32 and library.load():
        matrix = ops.Matrix(weight, bias, scales)
        return Replacement(matrix, like, matrix.nbytes)
    if scales is not None:
        size = weight.nbytes + scales.nbytes
        return Replacement(lambda x: linear(x, _dequantize(weight, scales), bias), like, size)
    if cpu_fp32 and torch.backends.mkldnn.is_available():
        packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 16)
        multiply = torch.ops.mkldnn._linear_pointwise
        return Replacement(lambda x: multiply(x, packed, bias, "none", [], ""), like, weight.nbytes)
    return Replacement(lambda x: linear(x, weight, bias), like, weight.nbytes)
