"""Chooses transformers' class for a checkpoint, and builds it without weights."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.monkey_patching import apply_patches

from ..checkpoint.configs import read_configs
from ..checkpoint.quantization import stored_quantization


def read_config(folder: str, trust_remote_code: bool) -> Any:
    """transformers' config. It has a `quantization_config` just if the weights are quantized."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    vars(config).pop("quantization_config", None)
    if stored := stored_quantization(read_configs(Path(folder))):
        config.quantization_config = stored
    return config


def quantization_of(config: Any) -> dict[str, Any]:
    return getattr(config, "quantization_config", {})


def reads_images(config: Any) -> bool:
    is_known = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return is_known and not config.is_encoder_decoder


def auto_class(config: Any, with_images: bool = False) -> Any:
    """Many vision-language checkpoints have another class for their text alone."""
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    has_own_code = "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    if has_own_code or (is_causal and not with_images):
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM  # whose error names the config


def build_skeleton(config: Any, trust_remote_code: bool, with_images: bool = False) -> Any:
    """The architecture on the `meta` device, where its weights have shapes and no values."""
    with torch.device("meta"):
        return auto_class(config, with_images).from_config(
            config, trust_remote_code=trust_remote_code
        )


def has_only_attention(model: Any) -> bool:
    """Whether it has no encoder and no recurrent mixer. All but MiniMax's have a convolution."""
    has_convolution = any(isinstance(module, nn.Conv1d) for module in model.modules())
    kinds = getattr(model.config.get_text_config(decoder=True), "layer_types", None) or ()
    return not (model.config.is_encoder_decoder or has_convolution or "linear_attention" in kinds)


def plain_linears(config: Any) -> Any:
    """Build Falcon with nn.Linear. Its own subclass computes the same, but nothing quantizes it."""
    if config.model_type != "falcon":
        return nullcontext()
    from transformers.models.falcon.modeling_falcon import FalconLinear

    return apply_patches({FalconLinear.__name__: nn.Linear})
