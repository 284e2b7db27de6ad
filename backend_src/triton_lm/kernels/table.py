"""The table through which a model reaches its kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .cpu import attention as cpu_attention
from .cpu import elementwise as cpu_elementwise
from .cpu import library
from .cpu import matrix as cpu_matrix
from .paged import AttentionLayer
from .reference import attention, elementwise, matrix
from .reference.attention import Attend
from .reference.matrix import Matrix


@dataclass
class Kernels:
    """Each model has its own table, which starts with the reference for every operation.

    At load, an entry is replaced by one from `fastest` if the model's logits stay right.
    """

    attention: Callable[[AttentionLayer], Attend] = attention.kernel_for
    matmul: Callable[[Matrix, torch.dtype], Matrix] = matrix.pack
    rms_norm: Callable[[Tensor, Tensor, float], Tensor] = elementwise.rms_norm
    rotary: Callable[[Tensor, Tensor, Tensor], Tensor] = elementwise.rotary
    silu_gate: Callable[[Tensor], Tensor] = elementwise.silu_gate


def fastest(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """The entries that beat the reference on this device, for activations of `dtype`."""
    if device.type == "cuda":
        return {"attention": _cuda_attention}
    if library.load() is None:
        return {"matmul": cpu_matrix.pack_for_onednn}
    entries = {"attention": cpu_attention.kernel_for, "matmul": cpu_matrix.pack}
    if dtype != torch.float32:
        return entries
    return entries | {
        "rms_norm": cpu_elementwise.rms_norm,
        "rotary": cpu_elementwise.rotary,
        "silu_gate": cpu_elementwise.silu_gate,
    }


def _cuda_attention(layer: AttentionLayer) -> Attend:
    # Imported during its check, so that a missing triton package costs only this entry.
    from .cuda.attention import kernel_for

    return kernel_for(layer)
