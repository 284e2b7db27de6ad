"""What the products of quantized weights share: tiles, split sums, and the way through cuBLAS."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import linear

from .launch import Gpu

# Beyond this many tokens the arithmetic dominates, and cuBLAS wins even after dequantizing.
MOST_TOKENS = 512
# Without tensor cores that comes far sooner. The way through cuBLAS moves 5 bytes a weight, and the
# kernel makes one multiply-add a weight for each token. By a T4's and a V100's data sheets, with
# the kernel at a third of their fp32 rate, the two take equal time at 15 to 21 tokens.
_MOST_TOKENS_WITHOUT_TENSOR_CORES = 16
_MOST_DEQUANTIZED = 1 << 28  # weights at once, which bounds the scratch memory
MOST_SPLITS = 8


class Tiles(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    num_warps: int
    num_stages: int
    per_multiprocessor: int  # how many programs it should get, if splitting the sums can help


def most_tokens(gpu: Gpu) -> int:
    """The most that the kernel multiplies. More go to cuBLAS."""
    return MOST_TOKENS if gpu.dot_uses_tensor_cores else _MOST_TOKENS_WITHOUT_TENSOR_CORES


def count_splits(gpu: Gpu, tiles: Tiles, programs: int, inputs: int) -> int:
    """How many programs share each sum, so that a product with few tiles still fills the GPU."""
    wanted = tiles.per_multiprocessor * gpu.multiprocessors // programs
    longest = inputs // (4 * tiles.inputs)  # a shorter loop would not fill its pipeline
    return max(1, min(wanted, longest, MOST_SPLITS))


@triton.jit
def store_split_sum(
    total: tl.tensor, y: tl.tensor, at: tl.tensor, live: tl.tensor, size: tl.tensor,
    partial_sums: tl.tensor, arrivals: tl.tensor, splits: tl.tensor, MOST: tl.constexpr,
) -> None:  # fmt: skip
    """The last split to finish adds them all up, in a fixed order so that results repeat.

    `arrivals` counts the finished splits of each tile, and is zero between launches.
    """
    tl.store(partial_sums + tl.program_id(2) * size + at, total, mask=live)
    tl.debug_barrier()  # every thread has stored before one of them counts the arrival
    counter = arrivals + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    if tl.atomic_add(counter, 1) == splits - 1:
        whole = tl.zeros(total.shape, tl.float32)
        for split in tl.static_range(MOST):
            part = partial_sums + split * size + at
            whole += tl.load(part, live & (split < splits), other=0.0, cache_modifier=".cg")
        tl.store(y + at, whole, mask=live)
        tl.store(counter, 0)


def multiply_on_cublas(
    x: Tensor, dequantize: Callable[[slice], Tensor], outputs: int, bias: Tensor | None
) -> Tensor:
    """`dequantize` gives these rows of the matrix as floats."""
    # A multiple of 16 rows keeps each part aligned, so all parts use one variant.
    height = max(16, _MOST_DEQUANTIZED // x.shape[-1] // 16 * 16)
    parts = []
    for start in range(0, outputs, height):
        rows = slice(start, start + height)
        parts.append(linear(x, dequantize(rows), None if bias is None else bias[rows]))
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)
