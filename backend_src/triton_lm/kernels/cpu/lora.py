"""LoRA's updates on a CPU, with the reference's signature."""

import ctypes
from ctypes import c_int64, c_void_p

import torch
from torch import Tensor

from ..reference import lora as reference
from ..reference.lora import LowRank
from .library import FLOAT_KINDS, WIDEST_VECTOR, Kernel, address, call, dense


class _LowRank(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("kind", "inputs", "outputs")),
        *((name, c_void_p) for name in ("down", "up", "scales", "bounds")),
    )


def add_lora(x: Tensor, y: Tensor, updates: LowRank, loras: Tensor) -> None:
    inputs, outputs = updates.down.shape[1], updates.up.shape[1]
    is_plain = (y.dtype, y.shape, y.stride(1)) == (torch.float32, (len(x), outputs), 1)
    if inputs % WIDEST_VECTOR or outputs % WIDEST_VECTOR or not is_plain:
        reference.add_lora(x, y, updates, loras)
        return
    x, loras = dense(x.float(), inputs), loras.contiguous()
    struct = _LowRank(
        *(FLOAT_KINDS[updates.down.dtype], inputs, outputs),
        *map(address, (updates.down, updates.up, updates.scales, updates.bounds)),
    )
    addresses = ctypes.addressof(struct), *map(address, (loras, x, y))
    call(Kernel.ADD_LORA, *addresses, y.stride(0), len(x), keep=struct)
