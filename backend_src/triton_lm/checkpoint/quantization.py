"""Finds how a checkpoint says that it is quantized, and whether we read that format. No torch."""

from collections.abc import Mapping
from typing import Any

from ..api.errors import SetupError, brief
from .configs import MODEL_CONFIG, MODELOPT_CONFIG

Config = Mapping[str, Any]  # a quantization_config

USE_ORIGINAL = "give the checkpoint that it was made from, and choose a --precision"
_COMPRESSED_FORMATS = {
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
}
_MODELOPT_ALGORITHMS = ("NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")


def stored_quantization(configs: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """The quantization_config, which here always has a quant_method. Empty for float weights."""
    model = configs.get(MODEL_CONFIG, {})
    text = model.get("text_config") or {}
    stored: dict[str, Any] = (
        model.get("quantization_config")
        or text.get("quantization_config")
        or configs.get(MODELOPT_CONFIG, {}).get("quantization")
        or {}
    )
    method = stored.get("quant_method")
    if str(method).startswith("modelopt") or (not method and "quant_algo" in stored):
        return _modelopt(stored)
    return stored | {"quant_method": method or "bitsandbytes"} if stored else {}


def _modelopt(stored: dict[str, Any]) -> dict[str, Any]:
    if stored.get("quant_algo") is None:  # it describes only a quantized KV cache
        return {}
    for algorithm in _algorithms(stored):
        if str(algorithm).upper() not in _MODELOPT_ALGORITHMS:
            raise SetupError(
                f"the checkpoint has ModelOpt's quant_algo {brief(algorithm)}, which is none of "
                f"{', '.join(_MODELOPT_ALGORITHMS)}; {USE_ORIGINAL}"
            )
    return stored | {"quant_method": "modelopt"}


def _algorithms(config: Config) -> list[Any]:
    """ModelOpt's names for the formats of the layers."""
    layers = config.get("quantized_layers")
    if config.get("quant_algo") == "MIXED_PRECISION" and isinstance(layers, dict):
        return [x.get("quant_algo") if isinstance(x, dict) else x for x in layers.values()]
    return [config.get("quant_algo")]


def is_weight_only(config: Config) -> bool:
    """Whether some of its 8-bit weights, if it has any, were not meant for FP8 activations."""
    method = config.get("quant_method")
    if method == "compressed-tensors":
        schemes = (x for x in weight_schemes(config) if x["weights"].get("num_bits") == 8)
        return not all(scheme.get("input_activations") for scheme in schemes)
    if method == "modelopt":
        return any(str(algorithm).upper() == "FP8_PB_WO" for algorithm in _algorithms(config))
    return method != "fp8"


def is_readable(config: Config) -> bool:
    """Other formats, such as 3-bit GPTQ, are left to transformers."""
    method = config.get("quant_method")
    if method == "awq":
        return config.get("bits", 4) == 4 and str(config.get("version", "gemm")).lower() == "gemm"
    if method == "gptq":
        return config.get("bits") in (4, 8) and gptq_format(config) in ("gptq", "gptq_v2")
    if method == "compressed-tensors":
        schemes = weight_schemes(config)
        formats = {scheme.get("format") or config.get("format") for scheme in schemes}
        bits = {scheme["weights"]["num_bits"] for scheme in schemes}
        is_dense = (config.get("sparsity_config") or {}).get("format", "dense") == "dense"
        is_plain = is_dense and not config.get("transform_config")
        return is_plain and bool(schemes) and formats <= _COMPRESSED_FORMATS and bits <= {4, 8}
    return method in ("fp8", "mxfp4", "modelopt", "bitsandbytes")


def gptq_format(config: Config) -> str:
    return str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()


def weight_schemes(config: Config) -> list[Config]:
    """compressed-tensors' groups of layers, without those that quantize only activations."""
    groups = config.get("config_groups") or {}
    return [scheme for scheme in groups.values() if scheme.get("weights")]
