"""Chooses transformers' class for a checkpoint, and builds only the parts that text needs."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.monkey_patching import apply_patches

from ..checkpoint.configs import read_configs
from ..checkpoint.quantization import stored_quantization
from ..layers.edits import after_init, submodules


def read_config(folder: str, trust_remote_code: bool) -> Any:
    """transformers' config. It has a `quantization_config` just if the weights are quantized."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    vars(config).pop("quantization_config", None)
    if stored := stored_quantization(read_configs(Path(folder))):
        config.quantization_config = stored
    return config


def quantization_of(config: Any) -> dict[str, Any]:
    return getattr(config, "quantization_config", {})


def auto_class(config: Any) -> Any:
    """A vision-language checkpoint that has no class for its text alone is loaded whole."""
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    has_own_code = "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    if is_causal or has_own_code:
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM  # whose error names the config


def build_skeleton(config: Any, trust_remote_code: bool) -> Any:
    """The architecture on the `meta` device, where its weights have shapes and no values."""
    with torch.device("meta"):
        return auto_class(config).from_config(config, trust_remote_code=trust_remote_code)


def has_only_attention(model: Any) -> bool:
    """Whether it has no encoder and no recurrent mixer. All but MiniMax's have a convolution."""
    has_convolution = any(isinstance(module, nn.Conv1d) for module in model.modules())
    kinds = getattr(model.config.get_text_config(decoder=True), "layer_types", None) or ()
    return not (model.config.is_encoder_decoder or has_convolution or "linear_attention" in kinds)


def remove_towers(model: Any) -> list[str]:
    """Remove the models inside it that read images or sound. Returns their names."""
    config = model.config
    others = [getattr(config, name, None) for name in ("vision_config", "audio_config")]
    kinds = tuple(type(other) for other in others if other is not None)
    removed = []
    for parent, name, module in submodules(model):
        if isinstance(module, transformers.PreTrainedModel) and isinstance(module.config, kinds):
            setattr(parent, name, nn.Module())
            removed.append(name)
    return removed


def built_without_towers(model_class: Any) -> AbstractContextManager[None]:
    """Inside, from_pretrained makes this class without its towers, and so never reads them."""

    def remove(model: Any) -> None:
        unused = {rf"(^|\.){name}\." for name in remove_towers(model)}
        model._keys_to_ignore_on_load_unexpected = unused.union(
            model._keys_to_ignore_on_load_unexpected or ()
        )

    return after_init(model_class, remove)


def plain_linears(config: Any) -> Any:
    """Build Falcon with nn.Linear. Its own subclass computes the same, but nothing quantizes it."""
    if config.model_type != "falcon":
        return nullcontext()
    from transformers.models.falcon.modeling_falcon import FalconLinear

    return apply_patches({FalconLinear.__name__: nn.Linear})
