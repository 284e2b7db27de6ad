"""The mixers' operations in fp32, with the reference's signatures."""

import ctypes
from ctypes import c_float, c_int64, c_void_p

import torch
from torch import Tensor

from ..paged import PackedBatch
from ..reference import mixers as reference
from ..states import L2_EPSILON, ConvLayer, Gating, RecurrentLayer
from .library import WIDEST_VECTOR, Kernel, address, call, dense

_SIZES = ("heads", "key_heads", "key_size", "value_size")


class _Ring(ctypes.Structure):
    _fields_ = (("data", c_void_p), *((name, c_int64) for name in ("slot", "rows", "width")))


class _Heads(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("head", c_int64), ("token", c_int64))


class _ConvLayer(ctypes.Structure):
    _fields_ = (
        ("inputs", _Ring),
        *((name, c_void_p) for name in ("weight", "bias")),
        *((name, c_int64) for name in ("width", "silu")),
    )


class _RecurrentLayer(ctypes.Structure):
    _fields_ = (
        *((name, _Ring) for name in ("decays", "keys", "updates")),
        ("states", c_void_p),
        *((name, c_int64) for name in ("slot_stride", *_SIZES)),
        *((name, c_void_p) for name in ("scan_decay", "scan_bias", "scan_skip")),
        *((name, c_float) for name in ("least_step", "most_step", "epsilon")),
    )


def convolve(x: Tensor, layer: ConvLayer, batch: PackedBatch) -> Tensor:
    x = _rows(x)
    y = x.new_empty((batch.num_tokens, layer.channels))
    weights = map(address, (layer.weight, layer.bias))
    struct = _ConvLayer(_ring(layer.inputs), *weights, layer.width, layer.silu)
    arrays = address(x), x.stride(0), address(y)
    call(Kernel.CONVOLVE, ctypes.addressof(struct), *_chunks(batch), *arrays, keep=struct)
    return y


def recur(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rates: Tensor,
    log_decays: Tensor | None,
    layer: RecurrentLayer,
    batch: PackedBatch,
) -> Tensor:
    inputs = [_rows(x) for x in (q, k, v, rates, log_decays) if x is not None]
    y = layer.empty_output(inputs[2])
    c_inputs = (_Heads * 5)(*(_Heads(address(x), x.stride(1), x.stride(0)) for x in inputs))
    c_layer = _RecurrentLayer(
        *map(_ring, (layer.decays, layer.keys, layer.updates)),
        *(address(layer.states), layer.states.stride(0)),
        *(getattr(layer, name) for name in _SIZES),
        epsilon=L2_EPSILON,
    )
    if scan := layer.scan:
        c_layer.scan_decay = address(scan.decay)
        c_layer.scan_bias = address(scan.bias)
        c_layer.scan_skip = address(scan.skip)
        c_layer.least_step = scan.least_step
        c_layer.most_step = scan.most_step
    structs = (c_layer, c_inputs)
    call(Kernel.RECUR, *map(ctypes.addressof, structs), *_chunks(batch), address(y), keep=structs)
    return y


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, gating: Gating) -> Tensor:
    if gating.group_size % WIDEST_VECTOR or gate.shape != x.shape:
        return reference.gated_norm(x, gate, weight, gating)
    width = len(weight)
    x = dense(x, width)
    gate = _rows(gate.reshape(-1, width))
    y = torch.empty_like(x)
    arrays = address(x), address(gate), gate.stride(0), address(dense(weight, width)), address(y)
    call(Kernel.GATED_NORM, *arrays, len(gate), width, *gating)
    return y


def _rows(x: Tensor) -> Tensor:
    """The kernels take any stride but over the last dimension."""
    if x.dtype is not torch.float32 or not x.is_cpu:
        raise TypeError(f"expected fp32 on the CPU, got {x.dtype} on {x.device}")
    return x if x.stride(-1) == 1 else x.contiguous()


def _ring(ring: Tensor) -> _Ring:
    return _Ring(address(ring), ring.stride(0), ring.shape[1], ring.shape[2:].numel())


def _chunks(batch: PackedBatch) -> tuple[int, int]:
    return address(batch.state_chunks), len(batch.state_chunks)
