"""How each format stores one linear layer."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...checkpoint.quantization import Config, gptq_format, weight_schemes
from ...kernels.reference.grouped import Code, unpack_nibbles
from .codes import Codes

Parts = Mapping[str, Tensor]  # a layer's tensors, by their names within the layer

_BNB_STATES = [f"weight.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4")]
PART_NAMES = {
    *("qweight", "qzeros", "scales", "g_idx", "weight", "weight_packed", "weight_shape"),
    *("weight_scale", "weight_scale_inv", "weight_zero_point", "weight_g_idx"),
    *("weight_global_scale", "weight_scale_2", "SCB", "weight_format", *_BNB_STATES),
    *("weight.absmax", "weight.quant_map", "weight.nested_absmax", "weight.nested_quant_map"),
}
# These tell how to round activations and the KV cache, which we keep as floats.
UNUSED_NAMES = {
    *("input_scale", "input_global_scale", "input_zero_point", "activation_scale", "output_scale"),
    *("q_scale", "k_scale", "v_scale", "k_bias", "v_bias"),
}
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight neighbouring outputs, in their int32
_BYTE_CODES = {
    torch.int8: Code.INT8,
    torch.float8_e4m3fn: Code.FP8,
    torch.float8_e5m2: Code.FP8_E5M2,
}
_MODELOPT_BLOCK = 128
_BNB_FP4_LARGEST = 12  # bitsandbytes' FP4 numbers are stored divided by this


def count_outputs(parts: Mapping[str, Any]) -> int:
    """From a layer's parts, as safetensors' unread slices; 0 if the layer is not quantized."""
    if state := _bnb_state(parts):
        return int(state["shape"][0])
    if "qweight" in parts:
        return int(parts["scales"].get_shape()[1])
    if {"weight_scale", "weight_scale_inv", "SCB"} & parts.keys():
        return int(parts["weight_packed" if "weight_packed" in parts else "weight"].get_shape()[0])
    return 0


def unpack(parts: Parts, config: Config) -> Codes:
    readers = {"awq": _awq, "gptq": _gptq, "bitsandbytes": _bitsandbytes}
    return readers.get(config["quant_method"], _scaled)(parts, config)


def _awq(parts: Parts, config: Config) -> Codes:
    """qweight is [inputs, outputs / 8], qzeros [groups, outputs / 8], scales [groups, outputs]."""
    codes, zeros = (
        _fields(parts[name], 4).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1).T
        for name in ("qweight", "qzeros")
    )
    groups = _runs(codes.shape[1], zeros.shape[1], [config.get("group_size")])
    return Codes(*_unsigned(codes, 4), groups, parts["scales"].T, _signed(zeros, 4))


def _gptq(parts: Parts, config: Config) -> Codes:
    """As AWQ, but qweight is packed along the inputs, and g_idx names each input's group."""
    scales = parts["scales"].T
    bits = 32 * parts["qzeros"].shape[1] // len(scales)  # a config can change it for some layers
    codes = _fields(parts["qweight"].T, bits)
    packed_zeros = parts["qzeros"]
    if gptq_format(config) == "gptq":
        # The first version stores each zero minus one. GPTQModel subtracts from whole words, where
        # a zero of 0 borrows from the next field, so the ones must be added in the same way.
        packed_zeros = packed_zeros + sum(1 << shift for shift in range(0, 32, bits))
    zeros = _signed(_fields(packed_zeros, bits).T, bits)
    groups = parts.get("g_idx")
    if groups is None:
        groups = _runs(codes.shape[1], scales.shape[1], [config.get("group_size")])
    return Codes(*_unsigned(codes, bits), groups.long(), scales, zeros)


def _scaled(parts: Parts, config: Config) -> Codes:
    """FP8, MXFP4, compressed-tensors and ModelOpt. A scale serves a block of any shape."""
    scales = parts["weight_scale_inv" if "weight_scale_inv" in parts else "weight_scale"]
    # A scale of one byte is an exponent, in the format E8M0.
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    scales = scales.reshape(len(scales) if scales.ndim else 1, -1)
    code, codes = _scaled_codes(parts)
    heights, widths = zip(*_block_shapes(config), strict=True)
    rows = _runs(len(codes), len(scales), heights)
    groups = parts.get("weight_g_idx")
    if groups is None or groups.min() < 0:
        groups = _runs(codes.shape[1], scales.shape[1], widths)

    zeros = parts.get("weight_zero_point")
    if zeros is not None:
        if zeros.dtype == torch.int32:  # packed along the outputs
            zeros = _signed(_fields(zeros.T, code.bits).T[: len(scales)], code.bits)
        zeros = zeros.float().reshape(scales.shape)[rows]
        if code not in (Code.INT4, Code.INT8) and zeros.any():
            raise ValueError("its codes are floats and have a zero point, which is not supported")

    row_scales = None  # NVFP4 has a second scale, for the whole tensor
    if "weight_scale_2" in parts:
        row_scales = parts["weight_scale_2"].float().reshape(()).expand(len(codes))
    elif "weight_global_scale" in parts:
        row_scales = 1 / parts["weight_global_scale"].float().reshape(()).expand(len(codes))
    return Codes(code, codes, groups.long(), scales[rows], zeros, row_scales)


def _scaled_codes(parts: Parts) -> tuple[Code, Tensor]:
    data = parts["weight_packed" if "weight_packed" in parts else "weight"]
    if data.dtype == torch.int32:
        inputs = int(parts["weight_shape"][1])
        bits = 32 * data.shape[1] // inputs
        return _unsigned(_fields(data, bits)[:, :inputs], bits)
    if data.dtype == torch.uint8:  # gpt-oss has a dimension for the groups
        return Code.FP4, unpack_nibbles(data.flatten(1))
    if data.dtype not in _BYTE_CODES or data.ndim != 2:
        raise ValueError(f"it has scales, and its weight is {data.dtype} {[*data.shape]}")
    return _BYTE_CODES[data.dtype], data.view(torch.uint8)


def _block_shapes(config: Config) -> list[Sequence[int | None]]:
    """The outputs and the inputs that may share a scale. Layers can differ in that."""
    shapes = [config.get("weight_block_size") or (1, None)]
    for scheme in weight_schemes(config):
        weights = scheme["weights"]
        shapes.append(weights.get("block_structure") or (1, weights.get("group_size")))
    if config["quant_method"] == "modelopt":
        shapes += [(1, 16), (_MODELOPT_BLOCK, _MODELOPT_BLOCK)]
    return shapes


def _bitsandbytes(parts: Parts, config: Config) -> Codes:
    """In 4 bits, the matrix is flattened and cut into blocks. Each has its largest magnitude."""
    state = _bnb_state(parts)
    if not state:
        return _llm_int8(parts)
    outputs, inputs = state["shape"]
    pairs = parts["weight"].view(torch.uint8).flatten()  # it may be stored as any dtype
    codes = torch.stack([pairs >> 4, pairs & 15], -1).flatten()[: outputs * inputs]
    maxima = parts["weight.absmax"]
    if "weight.nested_absmax" in parts:  # double quantization: these are codes too
        nested = parts["weight.nested_absmax"].repeat_interleave(state["nested_blocksize"])
        numbers = parts["weight.nested_quant_map"][maxima.int()]
        maxima = numbers * nested[: len(maxima)] + state["nested_offset"]
    size = math.gcd(inputs, state["blocksize"])  # a block may go on in the next row
    scales = maxima.repeat_interleave(state["blocksize"] // size)[: len(codes) // size]
    groups = torch.arange(inputs) // size
    layer = Codes(Code.NF4, codes.view(outputs, inputs), groups, scales.view(outputs, -1))
    if state["quant_type"] == "nf4":
        return layer
    row_scales = torch.full((outputs,), 1 / _BNB_FP4_LARGEST)
    return layer._replace(code=Code.BNB_FP4, row_scales=row_scales)


def _bnb_state(parts: Mapping[str, Any]) -> dict[str, Any]:
    """The shape and the block sizes of a 4-bit layer, which are stored as the bytes of JSON."""
    name = next((name for name in _BNB_STATES if name in parts), None)
    return json.loads(bytes(parts[name][...].tolist())) if name else {}


def _llm_int8(parts: Parts) -> Codes:
    """SCB is the largest magnitude in each row."""
    if parts.get("weight_format", 0) != 0:
        raise ValueError("its weight_format is one GPU's own tiling, and only rows are supported")
    codes = parts["weight"].view(torch.uint8)
    groups = torch.zeros(codes.shape[1], dtype=torch.int64)
    return Codes(Code.INT8, codes, groups, parts["SCB"].float()[:, None] / 127)


def _fields(words: Tensor, bits: int) -> Tensor:
    """int32 [rows, n] -> uint8 [rows, n * 32 / bits], from the lowest bits up."""
    if bits not in (4, 8):
        raise ValueError(f"it has {bits}-bit weights, and only 4 and 8 bits are supported")
    data = words.contiguous().view(torch.uint8)
    return data if bits == 8 else unpack_nibbles(data)


def _unsigned(fields: Tensor, bits: int) -> tuple[Code, Tensor]:
    """The codes of integers that are stored with half their range added."""
    return (Code.INT4, fields) if bits == 4 else (Code.INT8, fields ^ 128)


def _signed(fields: Tensor, bits: int) -> Tensor:
    """The values of such integers."""
    return fields.float() - (1 << (bits - 1))


def _runs(length: int, count: int, sizes: Sequence[int | None]) -> Tensor:
    """[length]: the run that each item is in. Only the config's `sizes` show a short last run."""
    fitting = (size for size in sizes if size and size > 0 and -(-length // size) == count)
    size = next(fitting, None)
    if size is None and length % count:
        raise ValueError(f"it has {count} scales for {length} weights, which fits no group size")
    return torch.arange(length) // (size or length // count)
