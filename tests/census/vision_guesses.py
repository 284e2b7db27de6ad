"""Guesses a tiny config and a processor for any image-text type, from their defaults."""

import inspect
import re

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import CONFIG_MAPPING, AutoModelForImageTextToText, PreTrainedConfig
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from tests.census.shapes import MOST_WEIGHTS
from tests.census.vision_shapes import BORROWED_PROCESSORS, OWN
from tests.support.tiny import small_sizes
from tests.support.vision import (
    llava_template,
    merged,
    processor_class,
    processor_parts,
    tokenizer_with,
)

PATCHES = 8  # along the side of a picture, where the tower takes one size
_WIDTHS = """out_hidden_size projection_dim output_dim text_hidden_size encoder_hidden_size mlp_dim
    projector_hidden_size projection_intermediate_size"""
_SIZES = {
    **dict.fromkeys(_WIDTHS.split(), 64),
    "depth": 2,
    "deepstack_visual_indexes": [0],
    "fullatt_block_indexes": [1],
    "vocab_size": 2048,  # some processors add a thousand tokens
    "max_position_embeddings": 4096,
}
_TOKEN_COUNTS = ("image_seq_len", "image_seq_length", "num_image_tokens")


def text_type_of(name):
    return CONFIG_MAPPING[name]().get_text_config(decoder=True).model_type


def guess(name, text_shape):
    """The config and the processor."""
    own = OWN.get(name, {})
    kind, image_kind = _processor_classes(name)
    config = _shrunk(
        CONFIG_MAPPING[name](), merged({"text_config": text_shape}, own.get("config", {}))
    )
    _share_out_axes(config.get_text_config(decoder=True))
    with torch.device("meta"):
        if AutoModelForImageTextToText.from_config(config).num_parameters() > MOST_WEIGHTS:
            raise ValueError("its config does not shrink by the usual keys")

    image_processor = image_kind(**_image_settings(image_kind, config) | own.get("images", {}))
    parts = processor_parts(kind, _tokenizer_for(kind), image_processor)
    processor = kind(**parts, **_processor_settings(kind, config) | own.get("processor", {}))
    placeholder = str(getattr(processor, "image_token", "<image>"))
    processor.chat_template = llava_template(own.get("placeholder", placeholder))
    _name_image_token(config, processor)
    return config, processor


def _processor_classes(name):
    """Its processor, and an image processor that needs no torchvision."""
    processor = PROCESSOR_MAPPING_NAMES.get(BORROWED_PROCESSORS.get(name, name))
    if processor is None:
        raise ValueError("transformers names no processor for it")
    relatives = [other for other, its in PROCESSOR_MAPPING_NAMES.items() if its == processor]
    for relative in [name, *relatives]:
        if image_processor := IMAGE_PROCESSOR_MAPPING_NAMES.get(relative, {}).get("pil"):
            return processor_class(processor), getattr(transformers, image_processor)
    raise ValueError("it has no image processor that runs without torchvision")


def _shrunk(default, overrides):
    """A config of the same class, and so for each config within it."""
    kind = type(default)
    present = default.to_dict()
    plain = kind().to_dict()
    # What the outer config has chosen for this part, such as its patch size.
    settings = {k: v for k, v in present.items() if isinstance(v, int | str) and v != plain.get(k)}
    settings |= small_sizes(present) | {k: v for k, v in _SIZES.items() if k in present}
    if "patch_size" in present and "image_size" in present:
        settings["image_size"] = PATCHES * int(np.max(default.patch_size))
    if "patch_size" in present:
        settings.pop("window_size", None)  # in a tower it counts pixels
    if present.get("sliding_window") is None:
        settings.pop("sliding_window", None)  # transformers' cache would heed it, and no layer
    parts = {k: v for k, v in vars(default).items() if isinstance(v, PreTrainedConfig)}
    settings |= {k: v for k, v in overrides.items() if not k.endswith("_config")}
    settings |= {k: _shrunk(part, overrides.get(k, {})) for k, part in parts.items()}
    return kind(**settings)


def _share_out_axes(config):
    """Qwen's kind divides a head's frequencies among three axes, by default for a wide head."""
    rope = getattr(config, "rope_parameters", None) or {}
    if "mrope_section" in rope or "mrope_section" not in (
        config.ignore_keys_at_rope_validation or ()
    ):
        return
    rope["rope_theta"] = 100.0
    if rope.get("partial_rotary_factor", 1) < 1:
        rope |= {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    else:
        rope["mrope_section"] = [3, 3, 2]


def _from_config(config, names):
    """The values that the config or its tower's has under these names."""
    values = {**vars(getattr(config, "vision_config", config)), **vars(config)}
    values["merge_size"] = values.get("spatial_merge_size")
    return {name: values[name] for name in names if isinstance(values.get(name), int | str)}


def _image_settings(kind, config):
    default = kind().to_dict()
    settings = _from_config(
        config, {"patch_size", "merge_size", "temporal_patch_size"} & {*default}
    )
    tower = getattr(config, "vision_config", config)
    side = int(np.max(getattr(tower, "image_size", 0)))
    for name in ("size", "crop_size", "max_image_size"):
        if not isinstance(size := default.get(name), dict):
            continue
        if {"shortest_edge", "longest_edge"} <= size.keys():  # these two count pixels
            settings[name] = {"shortest_edge": 56 * 56, "longest_edge": 224 * 224}
        elif side:
            settings[name] = dict.fromkeys(size, side)
    if "max_patches" in default and "min_patches" in default:
        settings["max_patches"] = 4  # tiles
    return settings


def _processor_settings(kind, config):
    names = inspect.signature(kind.__init__).parameters
    settings = {name: PATCHES**2 for name in _TOKEN_COUNTS if name in names}
    settings |= _from_config(config, names.keys() - {*_TOKEN_COUNTS})
    tower = getattr(config, "vision_config", config)
    if "num_additional_image_tokens" in names and tower.model_type == "clip_vision_model":
        settings["num_additional_image_tokens"] = 1  # its class token
    return settings


def _tokenizer_for(kind):
    """It has each token that the processor's source spells out, or asks the tokenizer for."""
    with open(kind.__init__.__code__.co_filename, encoding="utf-8") as file:
        source = file.read()
    spelled = re.findall(r"<[\w|｜▁/-]+>|\[IMG\w*\]|\]<\][\w ]+\[>\[", source)
    asked = re.findall(r'tokenizer(?:\.|, ")(\w+_token)(?:_id)?\b(?!\()', source)
    not_tokens = r"add_|return_|bos|eos|pad|unk"
    named = {name: f"<{name}>" for name in asked if not re.match(not_tokens, name)}
    return tokenizer_with(sorted(set(spelled)), named)


def _name_image_token(config, processor):
    """It is the commonest in a prompt of one image."""
    message = {"role": "user", "content": [{"type": "image", "image": Image.new("RGB", (99, 99))}]}
    ids = processor.apply_chat_template([message], tokenize=True, return_tensors="pt")
    image_token = int(ids.flatten().mode().values)
    for key, value in vars(config).items():
        if re.fullmatch(r"image_token_(id|index)", key):
            setattr(config, key, image_token)
        elif re.search(r"_token_(id|index)$", key) and isinstance(value, int) and value > 2:
            unused = _SIZES["vocab_size"] - 1
            setattr(config, key, getattr(processor, key, None) or unused)
