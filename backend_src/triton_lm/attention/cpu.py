"""Paged attention on the CPU kernel, with the reference's signature."""

import ctypes
from ctypes import c_float, c_int64, c_void_p

import torch
from torch import Tensor

from ..cpu.library import Kernel, call, load
from ..cpu.ops import address
from .layer import Layer
from .step import Step

_SIZES = ("heads", "kv_heads", "key_size", "value_size", "window")
_ARRAYS = ("slots", "query_starts", "lengths", "table_starts", "tables")


class _Layer(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("keys", "values", "sinks")),
        *((name, c_int64) for name in _SIZES),
        ("scale", c_float),
        ("softcap", c_float),
    )


class _Step(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in _ARRAYS),
        ("sequences", c_int64),
        ("tokens", c_int64),
    )


def covers(layer: Layer) -> bool:
    fits = layer.dtype == torch.float32 and layer.value_size % 16 == 0
    return layer.device.type == "cpu" and fits and load() is not None


def attend(q: Tensor, k: Tensor, v: Tensor, layer: Layer, step: Step) -> Tensor:
    tokens = q.shape[2]
    out = q.new_empty((1, tokens, layer.heads, layer.value_size))
    pools = map(address, (layer.keys, layer.values, layer.sinks))
    c_layer = _Layer(*pools, *(getattr(layer, n) for n in _SIZES), layer.scale, layer.softcap)
    c_step = _Step(*(getattr(step, n).data_ptr() for n in _ARRAYS), len(step.layout.spans), tokens)
    heads = [x if x.stride(3) == 1 else x.contiguous() for x in (q, k, v)]
    strided = (each for x in heads for each in (x.data_ptr(), x.stride(1), x.stride(2)))
    structs = (c_layer, c_step)
    call(Kernel.ATTEND, *map(ctypes.addressof, structs), *strided, out.data_ptr(), keep=structs)
    return out
