"""Weight formats. Each stores a matrix [outputs, inputs] in its own way, and multiplies by it."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, linear

INT8_GROUP = 64  # inputs that share a scale; RUN in cpu/tile.h
_CONVERTED_AT_ONCE = 3 << 16  # weights; as floats, this many stay in a CPU's cache
_CONVERTED_AT_ONCE_ON_GPU = 1 << 26  # converting takes up to 8 bytes for each
ALL_ROWS = slice(None)

# The arithmetic in which a CPU kernel multiplies float weights. Codes are always multiplied
# in int16, and so are the floats of "bf16" where the CPU has no fast bf16 product.
Products = Literal["fp32", "int16", "bf16"]


def frozen(tensor: Tensor) -> nn.Parameter:
    """A parameter stays the same object, so that a tied weight stays tied."""
    return tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, requires_grad=False)


class Matrix(nn.Module):
    """The base of every format. A kernel's own layout is a subclass beside that kernel."""

    def __init__(self, outputs: int, inputs: int) -> None:
        super().__init__()
        self.outputs = outputs
        self.inputs = inputs

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """x [..., inputs] -> [..., outputs]. The result and the bias have the dtype of x."""
        at_once = _CONVERTED_AT_ONCE if x.is_cpu else _CONVERTED_AT_ONCE_ON_GPU
        height = max(1, at_once // self.inputs)
        if height >= self.outputs:
            return linear(x, self.dense(x.dtype), bias)
        y = x.new_empty((*x.shape[:-1], self.outputs))
        for rows in (slice(start, start + height) for start in range(0, self.outputs, height)):
            y[..., rows] = linear(x, self.dense(x.dtype, rows))
        return y if bias is None else y + bias

    def dense(self, dtype: torch.dtype, rows: slice = ALL_ROWS) -> Tensor:
        """These rows as floats. A kernel's layout gives an empty tensor, which shows the dtype."""
        return torch.empty(0, dtype=dtype)

    def rows(self, ids: Tensor) -> Tensor:
        """[..., inputs]: these rows, if the format can serve as an embedding."""
        raise NotImplementedError

    def unpack(self) -> "Matrix":
        """The same weights in a format that no kernel has to read."""
        return self

    def layout(self) -> object:
        """Equal for matrices whose rows can be joined. Each parameter has a row for each output."""
        parameters = self.named_parameters()
        return type(self), self.inputs, *((name, x.dtype, x.shape[1:]) for name, x in parameters)

    def with_rows(self, tensors: dict[str, Tensor]) -> "Matrix":
        """A matrix of this layout that has these parameters, by name."""
        raise NotImplementedError


class FloatMatrix(Matrix):
    """Floats, which may be narrower than the activations."""

    def __init__(self, values: Tensor) -> None:
        super().__init__(*values.shape)
        self.values = frozen(values)

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if x.dtype == self.values.dtype:
            return linear(x, self.values, bias)
        return super().forward(x, bias)

    def dense(self, dtype: torch.dtype, rows: slice = ALL_ROWS) -> Tensor:
        return self.values[rows].to(dtype)

    def rows(self, ids: Tensor) -> Tensor:
        return embedding(ids, self.values)

    def with_rows(self, tensors: dict[str, Tensor]) -> Matrix:
        return FloatMatrix(**tensors)


class Int8Matrix(Matrix):
    """int8 codes with scales. Activations stay floats, so no row of a batch affects another.

    `codes` is [outputs, groups, group size] and `scales` is [outputs, groups, 1]. A group is
    INT8_GROUP inputs, with the last one padded by zeros, or else a whole row.
    """

    def __init__(self, codes: Tensor, scales: Tensor, inputs: int) -> None:
        super().__init__(len(codes), inputs)
        self.codes = frozen(codes)
        self.scales = frozen(scales)

    def dense(self, dtype: torch.dtype, rows: slice = ALL_ROWS) -> Tensor:
        codes = self.codes[rows]
        values = torch.empty_like(codes, dtype=dtype)
        return torch.mul(codes, self.scales[rows], out=values).flatten(1)[:, : self.inputs]

    def rows(self, ids: Tensor) -> Tensor:
        return (self.codes[ids] * self.scales[ids]).flatten(-2)[..., : self.inputs]

    def with_rows(self, tensors: dict[str, Tensor]) -> Matrix:
        return Int8Matrix(inputs=self.inputs, **tensors)


def pack(matrix: Matrix, dtype: torch.dtype) -> Matrix:
    """The format that is fastest for activations of `dtype`. Plain torch has no other."""
    return matrix
