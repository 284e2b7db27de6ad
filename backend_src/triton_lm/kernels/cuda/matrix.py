"""Gives a GPU's weights the formats that our kernels multiply."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ..reference.grouped import Code, GroupedMatrix
from ..reference.matrix import FloatMatrix, Int8Matrix, Matrix
from ..reference.stack import Stack
from .experts import PackedStack
from .grouped import MOST_TOKENS_WITHOUT_FP8, PackedMatrix
from .int8 import VARIANT_TOKENS, FusedInt8Matrix
from .matvec import matvec

_EXPERTS_TOKENS = (1, 9, 17, 33, 65)  # of a busy expert; between them, these use every variant
_HALVES = (torch.float16, torch.bfloat16)
_SAMPLE = 4096  # a check compares about so many outputs, to bound its memory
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
        return _checked(FusedInt8Matrix(matrix), matrix, dtype, VARIANT_TOKENS)
    if type(matrix) is GroupedMatrix and dtype in _HALVES:
        return _checked(PackedMatrix(matrix, dtype), matrix, dtype, VARIANT_TOKENS)
    if type(matrix) is FloatMatrix:  # GPT-2's is stored transposed, and so gets copied
        return _checked(MatvecFloatMatrix(matrix.values.contiguous()), matrix, dtype, (1,))
    return matrix


def stack(matrices: list[Matrix], dtype: torch.dtype) -> Stack | None:
    grouped = [matrix for matrix in map(as_grouped, matrices) if type(matrix) is GroupedMatrix]
    kinds = {(matrix.code, matrix.codes.shape) for matrix in grouped}
    if len(grouped) < len(matrices) or len(kinds) > 1 or dtype not in _HALVES:
        return None
    stacked = PackedStack(grouped, dtype)
    _check_stack(stacked, matrices, _EXPERTS_TOKENS)
    return stacked


def as_grouped(matrix: Matrix) -> Matrix:
    if type(matrix) is not Int8Matrix:
        return matrix
    codes = matrix.codes.view(torch.uint8)
    return GroupedMatrix(Code.INT8, codes, matrix.scales[..., 0], matrix.inputs)


def use_fp8(model: nn.Module, is_on: bool) -> bool:
    packed = (
        module for module in model.modules() if isinstance(module, PackedMatrix | PackedStack)
    )
    fitting = [module for module in packed if module.product.fits_fp8]
    large = (MOST_TOKENS_WITHOUT_FP8 + 1,)
    for module in fitting:
        module.product.uses_fp8 = is_on
    if not is_on:
        return False
    for module in fitting:
        if isinstance(module, PackedStack):
            _check_stack(module, module.unpack(), large)
        else:
            _checked(module, module.unpack(), module.product.codes.dtype, large)
    return bool(fitting)


def _checked(
    matrix: Matrix, plain: Matrix, dtype: torch.dtype, token_counts: tuple[int, ...]
) -> Matrix:
    """Compile each variant and compare it with the reference. The self-check reaches only some."""
    x = _activations(max(token_counts), plain, dtype)
    sample = slice(None, None, plain.outputs // _SAMPLE | 1)
    expected = linear(x, plain.dense(dtype, sample))
    for count in token_counts:
        _require_close(matrix.forward(x[:count], None)[:, sample], expected[:count])
    return matrix


def _check_stack(stacked: PackedStack, plain: list[Matrix], token_counts: Iterable[int]) -> None:
    """The same, where a busy expert gets so many tokens. Each token chooses one."""
    dtype = stacked.product.codes.dtype
    counts = [math.ceil(count * len(plain) / 2) for count in token_counts]
    x = _activations(max(counts), plain[0], dtype)
    choices = torch.arange(len(x), device=x.device) % len(plain)
    sample = slice(None, None, plain[0].outputs * len(plain) // _SAMPLE | 1)
    weights = torch.stack([matrix.dense(dtype, sample) for matrix in plain])
    by_expert = linear(x, weights.flatten(0, 1)).unflatten(1, weights.shape[:2])
    expected = by_expert[torch.arange(len(x), device=x.device), choices]
    for count in counts:
        y = stacked.forward(x[:count], None, stacked.route(choices[:count, None]))
        _require_close(y[:, sample], expected[:count])


def _activations(num_tokens: int, matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """Random numbers that rounding to FP8 keeps, so that its products meet the same tolerance."""
    device = next(matrix.parameters()).device
    generator = torch.Generator(device).manual_seed(0)
    x = torch.randn(num_tokens, matrix.inputs, generator=generator, device=device)
    x[:, 0] = 7  # each row's largest, which makes its scale a power of two
    return x.clamp_(-7, 7).to(torch.float8_e4m3fn).to(dtype)


def _require_close(got: Tensor, expected: Tensor) -> None:
    expected = expected.float()
    if not (got - expected).norm() <= _TOLERANCE * expected.norm():
        raise ValueError(f"its product differs from the reference for {len(got)} tokens")
