"""The table through which a model reaches its kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .cpu import attention as cpu_attention
from .cpu import elementwise as cpu_elementwise
from .cpu import library
from .cpu import lora as cpu_lora
from .cpu import matrix as cpu_matrix
from .cpu import mixers as cpu_mixers
from .cpu import sampling as cpu_sampling
from .cpu import sparse as cpu_sparse
from .cuda.toolchain import has_kernels
from .paged import AttentionLayer, PackedBatch
from .reference import attention, elementwise, matrix, mixers, sampling, sparse
from .reference.attention import Attend
from .reference.lora import LowRank, add_lora
from .reference.matrix import Matrix, Products
from .reference.sampling import DrawInput, PenaltyInput
from .reference.sparse import SparseKernels
from .reference.stack import Stack, no_fp8, no_stack
from .states import ConvLayer, Gating


@dataclass
class Kernels:
    """Each model has its own table, which starts with the reference for every operation.

    At load, an entry is replaced by one from `Platform.kernels` if the results stay right.
    """

    attention: Callable[[AttentionLayer], Attend] = attention.kernel_for
    matmul: Callable[[Matrix, torch.dtype], Matrix] = matrix.pack
    experts: Callable[[list[Matrix], torch.dtype], Stack | None] = no_stack
    fp8: Callable[[nn.Module, bool], bool] = no_fp8
    gelu: Callable[[Tensor, bool], Tensor] = elementwise.gelu
    norm: Callable[..., tuple[Tensor, Tensor]] = elementwise.norm
    rotary: Callable[..., tuple[Tensor, ...]] = elementwise.rotary
    silu_gate: Callable[[Tensor], Tensor] = elementwise.silu_gate
    convolve: Callable[[Tensor, ConvLayer, PackedBatch], Tensor] = mixers.convolve
    recur: Callable[..., Tensor] = mixers.recur
    gated_norm: Callable[[Tensor, Tensor, Tensor, Gating], Tensor] = mixers.gated_norm
    lora: Callable[[Tensor, Tensor, LowRank, Tensor], None] = add_lora
    penalize: Callable[[Tensor, PenaltyInput], None] = sampling.penalize
    best: Callable[[Tensor], tuple[Tensor, Tensor]] = sampling.best
    draw: Callable[[Tensor, DrawInput], Tensor] = sampling.draw
    sparse: SparseKernels = sparse.KERNELS


def fastest_on_cpu(device: torch.device, dtype: torch.dtype, products: Products) -> dict[str, Any]:
    if library.load() is None:
        return {}
    matmul = partial(cpu_matrix.pack, products=products)
    entries = {
        "attention": cpu_attention.kernel_for,
        "matmul": matmul,
        "lora": cpu_lora.add_lora,
        "best": cpu_sampling.best,
        "draw": cpu_sampling.draw,
        "sparse": cpu_sparse.KERNELS,
    }
    if dtype != torch.float32:
        return entries
    return entries | {
        "gelu": cpu_elementwise.gelu,
        "norm": cpu_elementwise.norm,
        "rotary": cpu_elementwise.rotary,
        "silu_gate": cpu_elementwise.silu_gate,
        "convolve": cpu_mixers.convolve,
        "recur": cpu_mixers.recur,
        "gated_norm": cpu_mixers.gated_norm,
    }


def fastest_on_cuda(device: torch.device, dtype: torch.dtype, products: Products) -> dict[str, Any]:
    return cuda_kernels() if has_kernels(device) else {}


def cuda_kernels() -> dict[str, Any]:
    # Only torch's CUDA builds bring the triton package. `require_toolchain` has checked for it.
    from .cuda import attention, elementwise, lora, matrix, mixers, sampling, sparse

    return {
        "attention": attention.kernel_for,
        "matmul": matrix.pack,
        "experts": matrix.stack,
        "fp8": matrix.use_fp8,
        "norm": elementwise.norm,
        "rotary": elementwise.rotary,
        "silu_gate": elementwise.silu_gate,
        "convolve": mixers.convolve,
        "recur": mixers.recur,
        "gated_norm": mixers.gated_norm,
        "lora": lora.add_lora,
        "penalize": sampling.penalize,
        "draw": sampling.draw,
        "sparse": sparse.KERNELS,
    }
