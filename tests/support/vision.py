"""Tiny random vision-language checkpoints with working processors, and pictures for them."""

import copy
import functools
import importlib.util
import io
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import (
    AutoImageProcessor,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedTokenizerFast,
    ProcessorMixin,
)
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from tests.support.templates import FOLDER as TEMPLATES
from tests.support.tiny import byte_level_tokenizer, randomized, tiny_config

VOCAB = 576  # the text tokenizer's 512, and room for a family's special tokens
CONTEXT = 512
WINDOW = 24  # shorter than the span of a Gemma's image

# As in LLaVA 1.5 and Mistral Small 3.1, of which TRL has no template.
_PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else IMAGE }}{% endfor %}{% endif %}"
)
MISTRAL_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ '[INST]' if m.role == 'user' else '' }}"
    + _PARTS.replace("IMAGE", "'[IMG]'")
    + "{{ '[/INST]' if m.role == 'user' else eos_token }}{% endfor %}"
)


def llava_template(placeholder):
    return (
        "{% for m in messages %}{{ m.role | upper }}: "
        + _PARTS.replace("IMAGE", f"'{placeholder}\\n'")
        + " {% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
    )


@dataclass
class Family:
    """What a checkpoint has beside its weights."""

    template: str
    tokens: list[str]  # its special tokens
    named_tokens: dict[str, str]  # more of them, which the tokenizer has as attributes
    token_ids: dict[str, str]  # the config's keys that hold a token's id
    config: dict
    image_processor: tuple[str, dict]
    processor: dict = field(default_factory=dict)


def _template(name):
    return (TEMPLATES / f"{name}.jinja").read_text("utf-8")


def _qwen(template, text_config, vision_config):
    rope = {
        "rope_type": "default",
        "rope_theta": 100.0,  # so that each of the three axes turns by a fair angle
        "mrope_section": [4, 2, 2],
        "mrope_interleaved": True,
    }
    tower = {"patch_size": 4, "out_hidden_size": 64, "num_position_embeddings": 64, "depth": 3}
    return Family(
        _template(template),
        tokens=["<|im_start|>", "<|im_end|>"],
        named_tokens={},
        token_ids={
            "image_token_id": "<|image_pad|>",
            "video_token_id": "<|video_pad|>",
            "vision_start_token_id": "<|vision_start|>",
            "vision_end_token_id": "<|vision_end|>",
        },
        config={
            "text_config": text_config | {"rope_parameters": rope | text_config["rope_parameters"]},
            "vision_config": tower | vision_config,
        },
        image_processor=(
            "Qwen2VLImageProcessorPil",
            {"patch_size": 4, "size": {"shortest_edge": 4 * 64, "longest_edge": 64 * 64}},
        ),
    )


_GEMMA_LAYERS = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": WINDOW,
}
FAMILIES = {
    # 4 tokens a tile, on up to 3 by 3 tiles and one for the whole picture.
    "idefics3": Family(
        _template("smolvlm"),
        tokens=[
            *["<|im_start|>", "<end_of_utterance>", "<fake_token_around_image>", "<global-img>"],
            *[f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)],
        ],
        named_tokens={},
        token_ids={"image_token_id": "<image>"},
        config={"vision_config": {"image_size": 16, "patch_size": 4}},
        image_processor=(
            "Idefics3ImageProcessorPil",
            {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}},
        ),
        processor={"image_seq_len": 4},
    ),
    # A token for 8 by 8 pixels, up to 64.
    "qwen3_vl": _qwen(
        "qwen3_vl",
        {"num_hidden_layers": 3, "rope_parameters": {}},
        {"deepstack_visual_indexes": [0, 1]},
    ),
    "qwen3_5": _qwen(
        "qwen3_5_nothink",
        {
            "num_hidden_layers": 4,
            "layer_types": ["linear_attention", "full_attention"] * 2,
            "rope_parameters": {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
        },
        {},
    ),
    # Always 36 tokens.
    "gemma3": Family(
        _template("gemma3"),
        tokens=["<start_of_turn>", "<end_of_turn>"],
        named_tokens={
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
            "image_token": "<image_soft_token>",
        },
        token_ids={
            "boi_token_index": "<start_of_image>",
            "eoi_token_index": "<end_of_image>",
            "image_token_index": "<image_soft_token>",
        },
        config={
            "mm_tokens_per_image": 36,
            "text_config": _GEMMA_LAYERS | {"query_pre_attn_scalar": 16},
            "tie_word_embeddings": False,  # or it would only repeat its last token
            "vision_config": {"image_size": 48, "patch_size": 4, "vision_use_head": False},
        },
        image_processor=("Gemma3ImageProcessorPil", {"size": {"height": 48, "width": 48}}),
        processor={"image_seq_length": 36},
    ),
    # Up to 70 tokens, the fewest that its processor allows.
    "gemma4": Family(
        _template("gemma4"),
        tokens=["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|think|>"],
        named_tokens={
            "boi_token": "<|image>",
            "eoi_token": "<image|>",
            "image_token": "<|image|>",
            "boa_token": "<|audio>",
            "eoa_token": "<audio|>",
            "audio_token": "<|audio|>",
        },
        token_ids={
            "boi_token_id": "<|image>",
            "eoi_token_id": "<image|>",
            "image_token_id": "<|image|>",
            "video_token_id": "<|video|>",
            "audio_token_id": "<|audio|>",
        },
        config={
            "text_config": _GEMMA_LAYERS
            | {
                "use_bidirectional_attention": "vision",
                "hidden_size_per_layer_input": 16,
                "vocab_size_per_layer_input": VOCAB,
                "global_head_dim": 32,
            },
            "vision_config": tiny_config(
                "gemma4_vision", patch_size=4, pooling_kernel_size=2, position_embedding_size=256
            ).to_dict(),
        },
        image_processor=(
            "Gemma4ImageProcessorPil",
            {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70},
        ),
        processor={"image_seq_length": 70},
    ),
    # A token for 8 by 8 pixels, up to 8 by 8, and a marker after each row.
    "mistral3": Family(
        MISTRAL_TEMPLATE,
        tokens=["[INST]", "[/INST]", "[IMG_BREAK]", "[IMG_END]"],
        named_tokens={},
        token_ids={"image_token_index": "[IMG]"},
        config={
            "text_config": {"sliding_window": None},
            "vision_config": {"image_size": 64, "patch_size": 4},
        },
        image_processor=(
            "PixtralImageProcessorPil",
            {"patch_size": 4, "size": {"longest_edge": 64}},
        ),
        processor={"patch_size": 4, "spatial_merge_size": 2},
    ),
    # Always 36 tokens.
    "llava": Family(
        llava_template("<image>"),
        tokens=[],
        named_tokens={},
        token_ids={"image_token_index": "<image>"},
        config={"image_seq_length": 36, "vision_config": {"image_size": 24, "patch_size": 4}},
        image_processor=(
            "CLIPImageProcessorPil",
            {"size": {"shortest_edge": 24}, "crop_size": {"height": 24, "width": 24}},
        ),
        processor={
            "patch_size": 4,
            "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": "default",
        },
    ),
}


def picture(seed, size=(56, 40)):
    """A PNG of that width and height: random colours that blend into each other."""
    colours = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(colours).resize(size, Image.Resampling.BICUBIC).save(file, "PNG")
    return file.getvalue()


def question(text, num_images=1):
    """A chat of one message, in the form that a request has after validation."""
    parts = [{"type": "image"} for _ in range(num_images)]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def _pixtral_processor():
    """Its module imports a function from one that needs torchvision. The PIL one has it too."""
    package = "transformers.models.pixtral"
    pil = importlib.import_module(f"{package}.image_processing_pil_pixtral")
    spec = importlib.util.find_spec(f"{package}.processing_pixtral")
    module = importlib.util.module_from_spec(spec)
    # Only for this import, so that the code under test finds transformers as it is.
    with patch.dict(sys.modules, {f"{package}.image_processing_pixtral": pil, spec.name: module}):
        spec.loader.exec_module(module)
    return module.PixtralProcessor


@functools.cache
def processor_class(name):
    """That class of transformers, taking None for video and audio, which may need torchvision."""
    stock = _pixtral_processor() if name == "PixtralProcessor" else getattr(transformers, name)
    return type(name, (stock,), {"check_argument_for_proper_class": lambda *_: None})


def processor_parts(kind, tokenizer, image_processor):
    given = {"tokenizer": tokenizer, "image_processor": image_processor}
    return {name: given.get(name) for name in kind.get_attributes()}


def tokenizer_with(tokens, named_tokens):
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=copy.deepcopy(byte_level_tokenizer().backend_tokenizer),
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=named_tokens,
    )
    tokenizer.add_tokens(tokens, special_tokens=True)
    return tokenizer


def merged(settings, overrides):
    """Dicts within them are merged too."""
    result = copy.deepcopy(settings)
    for key, value in overrides.items():
        is_nested = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = merged(result[key], value) if is_nested else value
    return result


def save_random(folder, config, processor):
    torch.manual_seed(0)
    model = randomized(AutoModelForImageTextToText.from_config(config, dtype=torch.float32))
    for weight in model.parameters():
        if not weight.any():  # such as a gate that would shut the image out
            weight.data.normal_(0, 0.5)
    model.generation_config = GenerationConfig(bos_token_id=1, eos_token_id=2, pad_token_id=0)
    model.save_pretrained(folder)
    # The processor's own `save_pretrained` fails on the parts that are None.
    processor.tokenizer.chat_template = processor.chat_template
    processor.tokenizer.save_pretrained(folder)
    settings = json.loads(processor.to_json_string())
    missing = [name for name in processor.get_attributes() if getattr(processor, name) is None]
    for name in missing:
        settings.pop(name, None)
    Path(folder, "processor_config.json").write_text(json.dumps(settings, indent=2), "utf-8")


def save_vision(folder, model_type, **overrides):
    """Overrides are the config's, such as `text_config={"sliding_window": 8}`."""
    family = FAMILIES[model_type]
    tokenizer = tokenizer_with([*family.tokens, *family.token_ids.values()], family.named_tokens)
    ids = {key: tokenizer.convert_tokens_to_ids(token) for key, token in family.token_ids.items()}
    sizes = {"text_config": {"vocab_size": VOCAB, "max_position_embeddings": CONTEXT}}
    config = tiny_config(model_type, **merged(merged(sizes | ids, family.config), overrides))
    name, settings = family.image_processor
    kind = processor_class(PROCESSOR_MAPPING_NAMES[model_type])
    parts = processor_parts(kind, tokenizer, getattr(transformers, name)(**settings))
    save_random(folder, config, kind(**parts, chat_template=family.template, **family.processor))
    return str(folder)


def stock_processor(checkpoint):
    """What AutoProcessor gives, less the parts for video and audio."""
    settings, _ = ProcessorMixin.get_processor_dict(checkpoint)
    kind = processor_class(settings["processor_class"])
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    parts = processor_parts(kind, tokenizer, AutoImageProcessor.from_pretrained(checkpoint))
    return kind.from_dict(settings | parts)


class VisionReference:
    """Plain transformers. The n-th image part of `messages` is the file `images[n]`."""

    def __init__(self, checkpoint, dtype=torch.float32):
        self.model = AutoModelForImageTextToText.from_pretrained(
            checkpoint, dtype=dtype, attn_implementation="eager"
        )
        self.processor = stock_processor(checkpoint)
        self.tokenizer = self.processor.tokenizer

    def inputs(self, messages, images=()):
        """The model's arguments."""
        messages = copy.deepcopy(list(messages))
        for message in messages:
            if isinstance(message["content"], str):
                message["content"] = [{"type": "text", "text": message["content"]}]
        parts = [part for m in messages for part in m["content"] if part["type"] == "image"]
        for part, file in zip(parts, images, strict=True):
            part["image"] = Image.open(io.BytesIO(file)).convert("RGB")
        inputs = self.processor.apply_chat_template(
            messages,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        return inputs.to(self.model.dtype)

    def prompt_ids(self, messages, images=()):
        return self.inputs(messages, images)["input_ids"][0].tolist()

    def decode(self, ids):
        return self.tokenizer.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def greedy(self, messages, images, count, **settings):
        """The new ids. With `eos_token_id=None` there are always `count`."""
        inputs = self.inputs(messages, images)
        ids = self.model.generate(**inputs, max_new_tokens=count, do_sample=False, **settings)
        return ids[0, inputs["input_ids"].shape[1] :].tolist()

    @torch.no_grad()
    def log_probs(self, messages, images=(), new=()):
        """[prompt + new, vocab], from one pass over the prompt and then one for each of `new`.

        In a single pass, a new token that happened to be the image's would count as one.
        """
        inputs = self.inputs(messages, images)
        length = inputs["input_ids"].shape[1]
        rows = [self.model(**inputs).logits[0]]
        if new:
            forced = [*new, new[-1]]  # the last step is only for its logits
            steps = self.model.generate(
                **inputs,
                max_new_tokens=len(forced),
                do_sample=False,
                eos_token_id=None,
                prefix_allowed_tokens_fn=lambda _, ids: [forced[len(ids) - length]],
                output_logits=True,
                return_dict_in_generate=True,
            )
            rows.extend(steps.logits[1:])
        return torch.cat(rows).float().log_softmax(-1)

    def chosen(self, messages, images, new):
        """The log-probability of each of `new` after the prompt."""
        rows = self.log_probs(messages, images, new[:-1])[-len(new) :]
        return rows[range(len(new)), list(new)].tolist()


vision_reference = functools.cache(VisionReference)
