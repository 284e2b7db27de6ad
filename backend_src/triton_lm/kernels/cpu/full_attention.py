"""Attention in which every query sees every key, on the CPU kernel."""

import ctypes
from ctypes import c_float, c_int64, c_void_p

import torch
from torch import Tensor

from .library import Kernel, address, call

_SIZES = ("out_stride", "heads", "queries", "keys", "size", "allows_bf16")


class _Heads(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("head", c_int64), ("token", c_int64))


class _FullAttention(ctypes.Structure):
    _fields_ = (
        *((name, _Heads) for name in ("q", "k", "v")),
        ("out", c_void_p),
        *((name, c_int64) for name in _SIZES),
        ("scale", c_float),
    )


def attend_fully(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: float, allows_bf16: bool
) -> None:
    """From [heads, tokens, size], fills `out` [queries, heads, size], whose rows may lie apart."""
    heads, queries, size = q.shape
    keys = k.shape[1]
    fits = k.shape == v.shape == (heads, keys, size) and out.shape == (queries, heads, size)
    is_plain = all(x.is_cpu and x.dtype is torch.float32 for x in (q, k, v, out))
    if not (fits and is_plain and out[0].is_contiguous()):
        raise TypeError(f"the attention kernel cannot take {q.dtype} {q.shape} and {k.shape}")
    inputs = [x if x.stride(2) == 1 else x.contiguous() for x in (q, k, v)]
    strided = (_Heads(address(x), x.stride(0), x.stride(1)) for x in inputs)
    sizes = out.stride(0), heads, queries, keys, size, allows_bf16
    struct = _FullAttention(*strided, address(out), *sizes, scale)
    call(Kernel.ATTEND_FULLY, ctypes.addressof(struct), keep=struct)
