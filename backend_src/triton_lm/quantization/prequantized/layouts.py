"""How each format stores one linear layer."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...kernels.reference.grouped import Code, GroupedMatrix, pack_nibbles
from ...kernels.reference.matrix import INT8_GROUP, Int8Matrix, Matrix

Config = Mapping[str, Any]  # the checkpoint's quantization_config
Parts = Mapping[str, Tensor]  # a layer's tensors, by the last part of their names

PART_NAMES = {
    *("qweight", "qzeros", "scales", "g_idx", "weight", "weight_packed", "weight_shape"),
    *("weight_scale", "weight_scale_inv", "weight_zero_point", "weight_g_idx"),
    *("input_scale", "input_zero_point", "activation_scale"),  # unused: activations stay floats
}
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight neighbouring outputs, in their int32
_COMPRESSED = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_CODES = {
    torch.uint8: Code.INT4,
    torch.int8: Code.INT8,
    torch.float8_e4m3fn: Code.FP8,
    torch.float8_e5m2: Code.FP8_E5M2,
}


class Codes(NamedTuple):
    """A layer, unpacked. Its weights are (codes - zeros[:, groups]) * scales[:, groups]."""

    codes: Tensor  # [outputs, inputs]: uint8 for 4 bits, or else int8 or FP8
    scales: Tensor  # [outputs, groups]
    zeros: Tensor  # [outputs, groups]
    groups: Tensor  # [inputs]


def is_readable(config: Config) -> bool:
    """Other formats, such as 3-bit GPTQ and NVFP4, are left to transformers."""
    method = config.get("quant_method")
    if method == "awq":
        return config.get("bits", 4) == 4 and str(config.get("version", "gemm")).lower() == "gemm"
    if method == "gptq":
        return config.get("bits") in (4, 8) and _gptq_format(config) in ("gptq", "gptq_v2")
    if method == "compressed-tensors":
        schemes = list(config.get("config_groups", {}).values())
        formats = {scheme.get("format") or config.get("format") for scheme in schemes}
        bits = {scheme["weights"]["num_bits"] for scheme in schemes if scheme.get("weights")}
        is_dense = (config.get("sparsity_config") or {}).get("format", "dense") == "dense"
        is_plain = is_dense and not config.get("transform_config") and formats <= set(_COMPRESSED)
        return is_plain and bool(bits) and bits <= {4, 8}
    return method == "fp8"


def count_outputs(shapes: Mapping[str, list[int]]) -> int:
    """From the shapes of a layer's parts; 0 if the layer is not quantized."""
    if "qweight" in shapes:
        return shapes["scales"][1]
    if {"weight_scale", "weight_scale_inv"} & shapes.keys():
        return (shapes.get("weight_packed") or shapes["weight"])[0]
    return 0


def unpack(parts: Parts, config: Config) -> Codes:
    readers = {"awq": _awq, "gptq": _gptq}
    return readers.get(config["quant_method"], _scaled)(parts, config)


def as_matrix(layer: Codes) -> Matrix:
    """An Int8Matrix, which has kernels, wherever that holds the same weights."""
    codes, scales, zeros, groups = layer
    inputs = len(groups)
    size = int(groups.bincount().max())
    order = groups.argsort(stable=True)
    if not torch.equal(groups[order], torch.arange(inputs) // size):
        raise ValueError("a layer's groups have different sizes")
    is_ordered = torch.equal(order, torch.arange(inputs))
    scales = scales.float()[..., None]
    if codes.dtype == torch.int8 and is_ordered and not zeros.any():
        if size == inputs:
            return Int8Matrix(codes[:, None].contiguous(), scales.contiguous(), inputs)
        if size % INT8_GROUP == 0 and inputs % size == 0:
            scales = scales.repeat_interleave(size // INT8_GROUP, 1)
            return Int8Matrix(codes.reshape(len(codes), -1, INT8_GROUP), scales, inputs)
    raw = codes.view(torch.uint8)  # not every operation takes FP8
    raw = pad(raw if is_ordered else raw[:, order], (0, -inputs % size)).contiguous()
    code = _CODES[codes.dtype]
    if code is Code.INT4:
        raw = pack_nibbles(raw)
        zeros = zeros - 8
    return GroupedMatrix(
        code,
        raw.view(len(codes), scales.shape[1], -1),
        scales[..., 0].contiguous(),
        inputs,
        zeros.to(torch.int8).contiguous() if zeros.any() else None,
        order=None if is_ordered else pad(order.int(), (0, -inputs % size), value=inputs),
    )


def _awq(parts: Parts, config: Config) -> Codes:
    """qweight is [inputs, outputs / 8], qzeros [groups, outputs / 8], scales [groups, outputs]."""
    codes, zeros = (
        _fields(parts[name], 4).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1).T
        for name in ("qweight", "qzeros")
    )
    groups = _runs(codes.shape[1], zeros.shape[1], config.get("group_size"))
    return _from_unsigned(Codes(codes, parts["scales"].T, zeros, groups), 4)


def _gptq(parts: Parts, config: Config) -> Codes:
    """As AWQ, but qweight is packed along the inputs, and g_idx names each input's group."""
    scales = parts["scales"].T
    bits = 32 * parts["qzeros"].shape[1] // len(scales)  # a config can change it for some layers
    codes = _fields(parts["qweight"].T, bits)
    packed_zeros = parts["qzeros"]
    if _gptq_format(config) == "gptq":
        # The first version stores each zero minus one. GPTQModel subtracts from whole words, where
        # a zero of 0 borrows from the next field, so the ones must be added in the same way.
        packed_zeros = packed_zeros + sum(1 << shift for shift in range(0, 32, bits))
    zeros = _fields(packed_zeros, bits).T
    groups = parts.get("g_idx")
    if groups is None:
        groups = _runs(codes.shape[1], scales.shape[1], config.get("group_size"))
    return _from_unsigned(Codes(codes, scales, zeros, groups.long()), bits)


def _gptq_format(config: Config) -> str:
    return str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()


def _scaled(parts: Parts, config: Config) -> Codes:
    """FP8 and compressed-tensors. A scale serves the whole matrix, a row, a group or a block."""
    scales = parts["weight_scale_inv" if "weight_scale_inv" in parts else "weight_scale"]
    # A scale of one byte is an exponent, in the format E8M0.
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    zeros = parts.get("weight_zero_point")
    if "weight_packed" not in parts:
        codes = parts["weight"]
        bits = 0
        zeros = torch.zeros_like(scales) if zeros is None else zeros.float()
    else:  # signed numbers, stored with half their range added
        inputs = int(parts["weight_shape"][1])
        bits = 32 * parts["weight_packed"].shape[1] // inputs
        codes = _fields(parts["weight_packed"], bits)[:, :inputs]
        if zeros is None:
            zeros = torch.full_like(scales, 2 ** (bits - 1))
        elif zeros.dtype == torch.int32:
            zeros = _fields(zeros.T, bits).T[: len(scales)]
        else:
            zeros = zeros.float() + 2 ** (bits - 1)
    scales, zeros = (x.reshape(len(x) if x.ndim else 1, -1) for x in (scales, zeros))
    height, width = _block_shape(config)
    rows = _runs(len(codes), len(scales), height)
    groups = parts.get("weight_g_idx")
    if groups is None or groups.min() < 0:
        groups = _runs(codes.shape[1], scales.shape[1], width)
    layer = Codes(codes, scales[rows], zeros[rows], groups.long())
    return _from_unsigned(layer, bits) if bits else layer


def _block_shape(config: Config) -> list[int]:
    """The outputs and the inputs that share a scale, or 0 where the config does not say."""
    for scheme in config.get("config_groups", {}).values():
        if weights := scheme.get("weights"):
            return weights.get("block_structure") or [1, weights.get("group_size") or 0]
    return config.get("weight_block_size") or [0, 0]


def _fields(words: Tensor, bits: int) -> Tensor:
    """int32 [rows, n] -> uint8 [rows, n * 32 / bits], from the lowest bits up."""
    if bits not in (4, 8):
        raise ValueError(f"a layer has {bits}-bit weights, and only 4 and 8 bits are supported")
    data = words.contiguous().view(torch.uint8)
    return data if bits == 8 else torch.stack([data & 15, data >> 4], -1).flatten(1)


def _from_unsigned(layer: Codes, bits: int) -> Codes:
    """8-bit codes become int8, so that a symmetric layer needs no zeros."""
    if bits == 4:
        return layer._replace(zeros=layer.zeros.float())
    codes = (layer.codes ^ 128).view(torch.int8)
    return layer._replace(codes=codes, zeros=layer.zeros.float() - 128)


def _runs(length: int, count: int, size: int | None) -> Tensor:
    """[length]: the run that each item is in. Only the config's `size` shows a short last run."""
    if not size or size < 0 or -(-length // size) != count:
        size = length // count
    return torch.arange(length) // size
