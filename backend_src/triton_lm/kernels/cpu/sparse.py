"""Sparse attention on the CPU kernels, with the references' signatures."""

import ctypes
from collections.abc import Sequence
from ctypes import c_int64, c_void_p

import torch
from torch import Tensor

from ..reference.sparse import SparseKernels
from ..sparse import Span
from .library import FLOAT_KINDS, Kernel, address, call, dense

_ARRAYS = ("block_tables", "table_starts", "first", "counts", "chosen")
_SIZES = ("rate", "kv_heads", "width", "key_size", "value_start", "value_size")


class _Span(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("entries", *_ARRAYS)),
        *((name, c_int64) for name in ("budget", "kind", "stride", *_SIZES)),
    )


def _struct_of(span: Span) -> _Span:
    layer = span.layer
    return _Span(
        address(layer.entries),
        *(address(getattr(span, name)) for name in _ARRAYS),
        0 if span.chosen is None else span.chosen.stride(0),
        FLOAT_KINDS[layer.dtype],
        layer.entries.stride(0),
        *(getattr(layer, name) for name in _SIZES),
    )


def choose(q: Tensor, weights: Tensor, keys: Span, budget: int, most: int) -> Tensor:
    num_tokens, heads, _ = q.shape
    q = dense(q.float(), keys.layer.key_size)
    weights = dense(weights, heads)
    chosen = q.new_empty((num_tokens, budget), dtype=torch.int32)
    struct = _struct_of(keys)
    addresses = ctypes.addressof(struct), *map(address, (q, weights, chosen))
    call(Kernel.CHOOSE_KEYS, *addresses, num_tokens, heads, budget, keep=struct)
    return chosen


def attend(q: Tensor, spans: Sequence[Span], scale: float, sinks: Tensor | None) -> Tensor:
    num_tokens, heads, _ = q.shape
    layer = spans[0].layer
    queries = dense(q.float(), layer.key_size)
    out = queries.new_empty((num_tokens, heads, layer.value_size))
    structs = (_Span * len(spans))(*map(_struct_of, spans))
    call(
        *(Kernel.ATTEND_SPANS, ctypes.addressof(structs), len(spans)),
        *(address(queries), address(sinks), address(out), num_tokens, heads, float(scale)),
        keep=structs,
    )
    return out.to(q.dtype)


KERNELS = SparseKernels(choose, attend)
