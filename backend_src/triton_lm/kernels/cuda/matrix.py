"""Gives a GPU's weights the formats that our kernels multiply."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..reference.matrix import FloatMatrix, Int8Matrix, Matrix
from .int8 import VARIANT_TOKENS, FusedInt8Matrix
from .matvec import matvec

_TOLERANCE = 0.02  # of a product's norm; rounding the weights to bf16 explains 0.003


class MatvecFloatMatrix(FloatMatrix):
    """cuBLAS is faster for everything but a single token."""

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if x.numel() == self.inputs:
            return matvec(x, self.values, bias)
        return super().forward(x, bias)

    def unpack(self) -> Matrix:
        return FloatMatrix(self.values)


def pack(matrix: Matrix, dtype: torch.dtype) -> Matrix:
    """Offloaded weights stay as they are, with the hooks that fetch them."""
    if any(tensor.is_meta for tensor in matrix.parameters()):
        return matrix
    if type(matrix) is Int8Matrix:
        return _checked(FusedInt8Matrix(matrix), dtype, VARIANT_TOKENS)
    if type(matrix) is FloatMatrix:  # GPT-2's is stored transposed, and so gets copied
        return _checked(MatvecFloatMatrix(matrix.values.contiguous()), dtype, (1,))
    return matrix


def _checked(matrix: Matrix, dtype: torch.dtype, token_counts: tuple[int, ...]) -> Matrix:
    """Compile each variant and compare it with the reference. The self-check reaches only some."""
    device = next(matrix.parameters()).device
    generator = torch.Generator(device).manual_seed(0)
    x = torch.randn(max(token_counts), matrix.inputs, generator=generator, device=device).to(dtype)
    sample = slice(None, None, matrix.outputs // 4096 | 1)  # of the outputs, to bound the memory
    expected = linear(x, matrix.dense(dtype, sample)).float()
    for count in token_counts:
        error = matrix.forward(x[:count], None)[:, sample] - expected[:count]
        if not error.norm() <= _TOLERANCE * expected[:count].norm():
            raise ValueError(f"its product differs from the reference for {count} tokens")
    return matrix
