"""Attention in which every query sees every key, on the CPU kernel."""

import ctypes
from collections.abc import Callable
from ctypes import c_float, c_int64, c_void_p
from functools import partial

import torch
from torch import Tensor

from ..paged import AttentionLayer, PackedBatch
from ..reference.attention import Attend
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
    struct = _struct(inputs, out, scale, allows_bf16)
    call(Kernel.ATTEND_FULLY, ctypes.addressof(struct), keep=struct)


def kernel_for_texts(
    paged: Callable[[AttentionLayer], Attend], allows_bf16: bool, layer: AttentionLayer
) -> Attend:
    """For batches of whole texts. The `paged` kernel takes the layers that this one cannot."""
    changes_scores = layer.window or layer.softcap or layer.sinks is not None
    is_plain = layer.dtype is torch.float32 and layer.key_size == layer.value_size
    if layer.is_two_way and is_plain and not changes_scores:
        return partial(_attend_texts, allows_bf16)
    return paged(layer)


def _attend_texts(
    allows_bf16: bool, q: Tensor, k: Tensor, v: Tensor, layer: AttentionLayer, batch: PackedBatch
) -> Tensor:
    inputs = [(x if x.stride(3) == 1 else x.contiguous())[0] for x in (q, k, v)]
    out = q.new_empty((1, batch.num_tokens, layer.heads, layer.value_size))
    struct = _struct(inputs, out[0], layer.scale, allows_bf16)
    texts = address(batch.query_starts), batch.num_sequences
    group = layer.heads // layer.kv_heads
    call(Kernel.ATTEND_TEXTS, ctypes.addressof(struct), *texts, group, keep=struct)
    return out


def _struct(inputs: list[Tensor], out: Tensor, scale: float, allows_bf16: bool) -> _FullAttention:
    """`inputs` are q, k and v."""
    strided = (_Heads(address(x), x.stride(0), x.stride(1)) for x in inputs)
    heads, queries, size = inputs[0].shape
    sizes = out.stride(0), heads, queries, inputs[1].shape[1], size, allows_bf16
    return _FullAttention(*strided, address(out), *sizes, scale)
