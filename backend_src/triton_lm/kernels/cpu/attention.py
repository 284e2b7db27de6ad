"""Paged attention on the CPU kernel, with the reference's signature."""

import ctypes
from ctypes import c_float, c_int64, c_void_p

from torch import Tensor

from ..paged import AttentionLayer, PackedBatch
from ..reference import attention as reference
from .library import FLOAT_KINDS, Kernel, address, call

_SIZES = ("heads", "kv_heads", "key_size", "value_size", "window", "is_chunked", "most_ahead")
_ARRAYS = ("slot_mapping", "query_starts", "lengths", "table_starts", "block_tables")


class _Layer(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("keys", "values", "sinks", "slopes")),
        *((name, c_int64) for name in ("key_stride", "value_stride", "kind", *_SIZES)),
        ("scale", c_float),
        ("softcap", c_float),
    )


class _Batch(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in (*_ARRAYS, "ahead")),
        ("sequences", c_int64),
        ("tokens", c_int64),
    )


def kernel_for(layer: AttentionLayer) -> reference.Attend:
    return attend if layer.value_size % 16 == 0 else reference.attend


def attend(q: Tensor, k: Tensor, v: Tensor, layer: AttentionLayer, batch: PackedBatch) -> Tensor:
    """A bf16 cache is multiplied in bf16 where the CPU can. All else is computed in fp32."""
    tokens = q.shape[2]
    heads = [(x if x.stride(3) == 1 else x.contiguous()).float() for x in (q, k, v)]
    out = heads[0].new_empty((1, tokens, layer.heads, layer.value_size))
    pools = map(address, (layer.keys, layer.values, layer.sinks, layer.slopes))
    sizes = (getattr(layer, name) for name in _SIZES)
    strides = layer.keys.stride(0), layer.values.stride(0)
    c_layer = _Layer(*pools, *strides, FLOAT_KINDS[layer.dtype], *sizes, layer.scale, layer.softcap)
    arrays = (address(getattr(batch, name)) for name in _ARRAYS)
    ahead = address(batch.ahead if layer.is_two_way else None)
    c_batch = _Batch(*arrays, ahead, batch.num_sequences, tokens)
    strided = (value for x in heads for value in (x.data_ptr(), x.stride(1), x.stride(2)))
    structs = (c_layer, c_batch)
    call(Kernel.ATTEND, *map(ctypes.addressof, structs), *strided, out.data_ptr(), keep=structs)
    return out.to(q.dtype)
