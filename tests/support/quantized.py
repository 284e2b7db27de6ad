"""Tiny quantized checkpoints, whose layers are packed and unpacked by each format's library."""

import json
import re
from functools import partial
from types import SimpleNamespace

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationScheme, dequantize, preset_name_to_scheme
from safetensors.torch import load, save_file
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.auto_round_packers import GROUP, awq, gptq, on_grid
from tests.support.reference import Reference
from tests.support.tiny import save_tiny


def compressed(form, **weights):
    scheme = QuantizationScheme(targets=["Linear"], weights=weights, format=form)
    compressor = BaseCompressor.get_value_from_registry(form)

    def pack(weight):
        size = weights.get("group_size", weight.shape[1])
        _, scales, zeros = on_grid(weight, weights["num_bits"], size, scheme.weights.symmetric)
        zeros = (zeros - 2 ** (weights["num_bits"] - 1)).to(scheme.weights.pytorch_dtype())
        if weights["strategy"] == "tensor":
            scales, zeros = scales[0], zeros[0]
        state = {"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}
        parts = compressor.compress(state, scheme)
        return parts, compressor.decompress(parts, scheme)["weight"]

    groups = {"group_0": scheme.model_dump(mode="json")}
    return (
        pack,
        {"quant_method": "compressed-tensors", "format": form, "config_groups": groups},
        weights["num_bits"],
    )


def fp8(weight, exponents=False):
    config = SimpleNamespace(
        weight_block_size=(32, 32), scale_fmt="ue8m0" if exponents else "float"
    )
    stored = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({"x.weight": weight})
    codes, scales = stored["x.weight"], stored["x.weight_scale_inv"]
    parts = {"weight": codes, "weight_scale_inv": scales.view(torch.uint8) if exponents else scales}
    return parts, codes.float() * scales.float().kron(torch.ones(32, 32))


def microscaled(preset, form):
    """compressed-tensors' MXFP4, MXFP8 and NVFP4."""
    scheme = preset_name_to_scheme(preset, ["Linear"])
    compressor = BaseCompressor.get_value_from_registry(form)
    bits = scheme.weights.num_bits

    def pack(weight):
        largest = weight.unflatten(1, (-1, scheme.weights.group_size)).abs().amax(2)
        scales = largest / (6 if bits == 4 else 448)
        state = {"weight": weight, "weight_scale": scales.log2().ceil().exp2()}
        if "nvfp4" in form:
            overall = 448 / scales.max()[None]
            state["weight_global_scale"] = overall
            state["weight_scale"] = (scales * overall).to(torch.float8_e4m3fn).float()
        parts = compressor.compress(state, scheme)
        # As the compressor's `decompress`, which would round the weights to bf16.
        numbers = parts.get("weight")
        if bits == 4:
            numbers = unpack_fp4_from_uint8(parts["weight_packed"], *weight.shape)
        scales = parts["weight_scale"]
        scales = scales if "nvfp4" in form else decompress_mx_scale(scales)
        overall = parts.get("weight_global_scale")
        return parts, dequantize(
            numbers.float(), scales.float(), args=scheme.weights, global_scale=overall
        )

    groups = {"group_0": scheme.model_dump(mode="json")}
    config = {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}
    return pack, config, bits


def modelopt_nvfp4(weight):
    """The reverse of what compressed-tensors' ModelOptConverter does."""
    parts, floats = FORMATS["nvfp4"][0](weight)
    return {
        "weight": parts["weight_packed"],
        "weight_scale": parts["weight_scale"],
        "weight_scale_2": 1 / parts["weight_global_scale"][0],
        "input_scale": torch.tensor(0.5),
    }, floats


def modelopt_fp8(weight):
    parts, floats = FORMATS["fp8 by tensor"][0](weight)
    return parts | {"weight_scale": parts["weight_scale"][0], "k_scale": torch.tensor(1.0)}, floats


def gpt_oss(stack):
    """`stack` is [experts, inputs, outputs]."""
    parts, _ = FORMATS["mxfp4"][0](stack.mT.flatten(0, 1))
    scales = parts["weight_scale"].unflatten(0, (len(stack), -1))
    blocks = parts["weight_packed"].view(*scales.shape, 16)
    floats = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {"_blocks": blocks, "_scales": scales}, floats


def bitsandbytes(weight, **options):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit  # a slow import

    codes, state = quantize_4bit(weight.bfloat16().float(), **options)
    parts = {f"weight.{name}": x.clone() for name, x in state.as_dict(packed=True).items()}
    state.shape = (1, weight.numel())  # its CPU kernel misreads blocks that cross a row's end
    return parts | {"weight": codes}, dequantize_4bit(codes, state).view_as(weight)


BNB = {"quant_method": "bitsandbytes", "load_in_4bit": True}
FP8 = {"quant_method": "fp8", "weight_block_size": [32, 32]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP}
BY_GROUP = {"num_bits": 4, "strategy": "group", "group_size": GROUP}
FORMATS = {  # the packer, the quantization_config, and the bits
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"}, 4),
    "gptq": (gptq, GPTQ, 4),
    "gptq v2": (partial(gptq, version=2), GPTQ | {"checkpoint_format": "gptq_v2"}, 4),
    "gptq desc_act": (partial(gptq, shuffled=True), GPTQ | {"desc_act": True}, 4),
    "gptq 8 bits": (partial(gptq, bits=8), GPTQ | {"bits": 8}, 8),
    "gptq int8": (partial(gptq, bits=8, symmetric=True), GPTQ | {"bits": 8}, 8),
    "w4a16": compressed("pack-quantized", **BY_GROUP),
    "w4a16 asymmetric": compressed("pack-quantized", **BY_GROUP, symmetric=False),
    "w8a16 int8": compressed("pack-quantized", num_bits=8, strategy="channel"),
    "w8a8 int8": compressed("int-quantized", num_bits=8, strategy="channel"),
    "fp8 by row": compressed("float-quantized", num_bits=8, type="float", strategy="channel"),
    "fp8 by tensor": compressed("float-quantized", num_bits=8, type="float", strategy="tensor"),
    "fp8 by block": (fp8, FP8, 8),
    "fp8 with exponents": (partial(fp8, exponents=True), FP8, 8),
    "mxfp4": microscaled("MXFP4A16", "mxfp4-pack-quantized"),
    "mxfp8": microscaled("MXFP8A16", "mxfp8-quantized"),
    "nvfp4": microscaled("NVFP4A16", "nvfp4-pack-quantized"),
    "modelopt nvfp4": (modelopt_nvfp4, {"quant_algo": "NVFP4", "group_size": 16}, 4),
    "modelopt fp8": (modelopt_fp8, {"quant_method": "modelopt", "quant_algo": "FP8"}, 8),
    "gpt-oss": (gpt_oss, {"quant_method": "mxfp4"}, 4),
    "nf4": (partial(bitsandbytes, quant_type="nf4"), BNB, 4),
    "nf4 twice": (partial(bitsandbytes, quant_type="nf4", compress_statistics=True), BNB, 4),
    "fp4": (partial(bitsandbytes, quant_type="fp4"), BNB, 4),
}
# Where kernels round, a token must not be able to choose between experts that nearly tie.
EVERY_EXPERT = {"num_experts_per_tok": 4}
LAYERS = r"layers\..*(_proj|w[123])\.weight"


def _seeded(pack, weight, seed):
    """So that a checkpoint does not depend on which tests came before."""
    torch.manual_seed(seed)
    return pack(weight)


def save_quantized(folder, model_type, form, extra=None, layers=LAYERS, process=None, **overrides):
    """Returns transformers' model with the weights that the checkpoint stands for.

    AWQ and GPTQ are packed in `process`.
    """
    pack, config, _ = FORMATS[form]
    is_apart = config.get("quant_method") in ("awq", "gptq")
    layers = r"experts\..*_proj$" if form == "gpt-oss" else layers
    save_tiny(folder, model_type, **overrides)
    file = folder / "model.safetensors"
    floats = load(file.read_bytes())
    stored = dict(extra or {})
    for key, weight in floats.items():
        if re.search(layers, key) and "vision" not in key:
            seeded = partial(_seeded, pack, weight, len(stored))
            parts, floats[key] = process.submit(seeded).result() if is_apart else seeded()
            stored |= {key.removesuffix("weight") + name: part for name, part in parts.items()}
        else:
            stored[key] = weight
    save_file({key: x.contiguous() for key, x in floats.items()}, file, {"format": "pt"})
    reference = Reference(folder)
    file.unlink()  # the reference may still map it
    save_file({key: x.contiguous() for key, x in stored.items()}, file, {"format": "pt"})
    if "quant_method" in config:
        whole = json.loads((folder / "config.json").read_text()) | {"quantization_config": config}
        (folder / "config.json").write_text(json.dumps(whole))
    else:  # as ModelOpt used to export them
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": config}))
    return reference
