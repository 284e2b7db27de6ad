"""Writes checkpoints in stored formats.

The suite holds our readers to the formats' own libraries. Here the question is only whether the
device multiplies the weights rightly, so plain torch packs all but the 4-bit floats.
"""

import importlib.util
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

_GROUP = 32
_ZERO = 8  # the 4-bit code of 0

# A packer gives a layer's stored parts, and the weight that they stand for.
Packed = tuple[dict[str, Tensor], Tensor]


def _four_bits(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Codes [outputs, inputs], scales [outputs, groups], and the weight that they stand for."""
    groups = weight.unflatten(1, (-1, _GROUP))
    scales = (groups.abs().amax(2, keepdim=True) / 7).half()
    steps = (groups / scales).round()
    return (steps + _ZERO).flatten(1).byte(), scales[..., 0], (steps * scales).flatten(1)


def _words(codes: Tensor) -> Tensor:
    """Eight neighbours of a row in each int32, from the lowest bits up."""
    return (codes[:, ::2] | codes[:, 1::2] << 4).contiguous().view(torch.int32)


def _zeros(scales: Tensor, code: int) -> Tensor:
    return _words(torch.full(scales.T.shape, code, dtype=torch.uint8))


def _awq(weight: Tensor) -> Packed:
    codes, scales, rounded = _four_bits(weight)
    interleaved = codes.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1)
    parts = {"qweight": _words(interleaved), "qzeros": _zeros(scales, _ZERO), "scales": scales.T}
    return parts, rounded


def _gptq(weight: Tensor) -> Packed:
    codes, scales, rounded = _four_bits(weight)
    parts = {"qweight": _words(codes).T, "qzeros": _zeros(scales, _ZERO - 1), "scales": scales.T}
    return parts, rounded


def _compressed(weight: Tensor) -> Packed:
    codes, scales, rounded = _four_bits(weight)
    shape = torch.tensor(weight.shape)
    return {"weight_packed": _words(codes), "weight_scale": scales, "weight_shape": shape}, rounded


def _fp8(weight: Tensor) -> Packed:
    blocks = weight.unflatten(1, (-1, _GROUP)).unflatten(0, (-1, _GROUP))
    scales = blocks.abs().amax((1, 3)) / torch.finfo(torch.float8_e4m3fn).max
    spread = scales.kron(torch.ones(_GROUP, _GROUP))
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread


def _fp8_rows(weight: Tensor) -> Packed:
    scales = weight.abs().amax(1, keepdim=True).float() / torch.finfo(torch.float8_e4m3fn).max
    codes = (weight / scales).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * scales


_W4A16 = {"num_bits": 4, "strategy": "group", "group_size": _GROUP, "symmetric": True}
_IN_TORCH = {  # the packer, and the quantization_config
    "AWQ": (_awq, {"quant_method": "awq", "bits": 4, "group_size": _GROUP, "version": "GEMM"}),
    "GPTQ": (_gptq, {"quant_method": "gptq", "bits": 4, "group_size": _GROUP}),
    "compressed-tensors": (
        _compressed,
        {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": _W4A16}},
        },
    ),
    "FP8": (_fp8, {"quant_method": "fp8", "weight_block_size": [_GROUP, _GROUP]}),
    "FP8 by row": (_fp8_rows, {"quant_method": "fp8"}),
}
_IN_THE_SUITE = {"NVFP4": "nvfp4", "MXFP4": "gpt-oss"}  # with their names there
FORMATS = (*_IN_TORCH, *_IN_THE_SUITE)


def lacking_package(form: str) -> str:
    """What packing this format needs and this Python does not have, if anything."""
    if form in _IN_THE_SUITE and not importlib.util.find_spec("compressed_tensors"):
        return "it needs the package compressed-tensors"
    return ""


def _packer(form: str) -> tuple[Callable[[Tensor], Packed], dict[str, Any]]:
    if form in _IN_TORCH:
        return _IN_TORCH[form]
    from tests.support import quantized

    pack, quantization, _ = quantized.FORMATS[_IN_THE_SUITE[form]]
    return lambda weight: pack(weight.float()), quantization


def store_as(form: str, model: Any, folder: Path) -> None:
    """Replaces the model's checkpoint in `folder`, and rounds the model's weights to match."""
    pack, quantization = _packer(form)
    ending = "_proj" if form == "MXFP4" else "_proj.weight"  # gpt-oss packs only its experts
    stored = {}
    for key, weight in model.state_dict().items():
        if not key.endswith(ending):
            stored[key] = weight
            continue
        parts, rounded = pack(weight)
        weight.copy_(rounded)
        for name, part in parts.items():
            stored[key.removesuffix("weight") + name] = part.contiguous()
    weights_file = folder / "model.safetensors"
    weights_file.unlink()  # the model may still map it
    save_file(stored, weights_file, {"format": "pt"})
    config_file = folder / "config.json"
    config = json.loads(config_file.read_text("utf-8")) | {"quantization_config": quantization}
    config_file.write_text(json.dumps(config), "utf-8")
