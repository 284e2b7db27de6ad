"""Chooses transformers' class for a checkpoint, and builds only the parts that text needs."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from typing import Any

import transformers
from torch import nn
from transformers.monkey_patching import apply_patches

from .edits import Edits, submodules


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


def has_only_attention(model: Any) -> bool:
    """Whether it has no encoder and no recurrent mixer. Each known mixer has a convolution."""
    has_mixer = any(isinstance(module, nn.Conv1d) for module in model.modules())
    return not (model.config.is_encoder_decoder or has_mixer)


def remove_towers(model: Any) -> list[str]:
    """Remove the models inside it that read images or sound. Returns their names."""
    config = model.config
    others = [getattr(config, name, None) for name in ("vision_config", "audio_config")]
    kinds, removed = tuple(type(each) for each in others if each is not None), []
    for parent, name, module in submodules(model) if kinds else ():
        if isinstance(module, transformers.PreTrainedModel) and isinstance(module.config, kinds):
            setattr(parent, name, nn.Module())
            removed.append(name)
    return removed


@contextmanager
def built_without_towers(model_class: Any) -> Iterator[None]:
    """Inside, from_pretrained makes this class without its towers, and so never reads them."""
    stock = model_class.__init__

    @wraps(stock)
    def init(model: Any, *args: Any, **kwargs: Any) -> None:
        stock(model, *args, **kwargs)
        unused = {rf"(^|\.){name}\." for name in remove_towers(model)}
        model._keys_to_ignore_on_load_unexpected = unused.union(
            model._keys_to_ignore_on_load_unexpected or ()
        )

    with Edits() as edits:
        edits.set(model_class, "__init__", init)
        yield


def plain_linears(config: Any) -> Any:
    """Build Falcon with nn.Linear. Its own subclass computes the same, but nothing quantizes it."""
    if config.model_type != "falcon":
        return nullcontext()
    from transformers.models.falcon.modeling_falcon import FalconLinear

    return apply_patches({FalconLinear.__name__: nn.Linear})
