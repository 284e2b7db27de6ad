"""Linear layers in each weight format, and the fastest form of each on this machine."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from ..cpu import library, ops


def frozen(tensor: Tensor) -> nn.Parameter:
    """A parameter stays the same object, so that a tied weight stays tied."""
    return tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, requires_grad=False)


class StandIn(nn.Module):
    """Replaces a module that had a `weight`. Its own is empty: models ask it for their dtype."""

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self.weight = frozen(like.new_empty(0))


class Int8Linear(nn.Module):
    """int8 weights with float activations, so that no row of a batch affects another.

    `codes` is [outputs, groups, group size] and `scales` is [outputs, groups, 1]. The last group
    is padded with zeros where its size does not divide `inputs`.
    """

    def __init__(
        self, codes: Tensor, scales: Tensor, bias: Tensor | None, inputs: int, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.codes, self.scales, self.bias = frozen(codes), frozen(scales), bias
        self.inputs, self.dtype = inputs, dtype  # the dtype is that of the arithmetic

    @property
    def weight(self) -> Tensor:
        """[outputs, inputs], dequantized anew at each access."""
        weight = torch.empty_like(self.codes, dtype=self.dtype)
        return torch.mul(self.codes, self.scales, out=weight).flatten(1)[:, : self.inputs]

    def forward(self, x: Tensor) -> Tensor:
        return linear(x.to(self.dtype), self.weight, self.bias)


class WideLinear(nn.Module):
    """16-bit weights with fp32 arithmetic, in plain torch."""

    dtype = torch.float32

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.weight = frozen(matrix_of(module))
        self.bias: Any = module.bias

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.float()
        return linear(x.float(), self.weight.float(), bias)


class CpuLinear(StandIn):
    """A product on our CPU kernel, which sums in fp32 whatever the weights' format."""

    def __init__(self, matrix: ops.Matrix, like: Tensor) -> None:
        super().__init__(like)
        self.matrix = matrix
        for name, tensor in zip(("panels", "scales", "offsets"), matrix.tensors, strict=True):
            self.register_buffer(name, tensor)  # so that they count as the model's memory

    def forward(self, x: Tensor) -> Tensor:
        return self.matrix(x.float()).to(x.dtype)


class OneDnnLinear(StandIn):
    """An fp32 product on oneDNN's own weight layout, for CPUs where our kernel cannot run."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight)
        self.panels = nn.Buffer(torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 16))
        self.register_buffer("offsets", bias)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = torch.ops.mkldnn._linear_pointwise(x, self.panels, self.offsets, "none", [], "")
        return y


def is_plain_linear(module: Any) -> bool:
    """By exact type: a subclass, such as a router or a bitsandbytes layer, does other work."""
    return type(module) in (nn.Linear, Conv1D)


def is_linear(module: Any) -> bool:
    return is_plain_linear(module) or type(module) in (Int8Linear, WideLinear)


def matrix_of(module: Any) -> Tensor:
    """The stored weights as [outputs, inputs]. GPT-2's Conv1D holds the transpose."""
    if type(module) is Int8Linear:
        return module.codes.flatten(1)[:, : module.inputs]
    weight: Tensor = module.weight
    return weight.T if type(module) is Conv1D else weight


def num_outputs(module: Any) -> int:
    return len(matrix_of(module))


def can_merge(*modules: Any) -> bool:
    """Whether these are linear layers of one format, which `product` can join."""
    return all(map(is_linear, modules)) and (
        len({(type(m), matrix_of(m).dtype, matrix_of(m).shape[1]) for m in modules}) == 1
    )


def product(*modules: Any) -> nn.Module:
    """One matrix product that gives the outputs of these linear layers side by side."""

    def joined(tensors: list[Tensor]) -> Tensor:
        return tensors[0] if len(tensors) == 1 else torch.cat(tensors)

    first, stored = modules[0], matrix_of(modules[0])
    like = stored.new_empty(0, dtype=getattr(first, "dtype", stored.dtype))
    bias = None
    if any(each.bias is not None for each in modules):
        biases = [like.new_zeros(num_outputs(m)) if m.bias is None else m.bias for m in modules]
        bias = frozen(torch.cat(biases))
    on_kernels = like.is_cpu and library.load() is not None
    if type(first) is Int8Linear:
        codes, scales = joined([m.codes for m in modules]), joined([m.scales for m in modules])
        merged = Int8Linear(codes, scales, bias, first.inputs, like.dtype)
        if on_kernels:
            return CpuLinear(ops.Matrix(matrix_of(merged), bias, scales[..., 0]), like)
        return merged
    weight = joined([matrix_of(each) for each in modules])
    if on_kernels:
        return CpuLinear(ops.Matrix(weight, bias), like)
    if like.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        return OneDnnLinear(weight, bias)
    plain = nn.Linear(weight.shape[1], len(weight), device="meta")
    plain.weight = frozen(weight)
    plain.register_parameter("bias", bias)
    return plain
