"""Checkpoints with random weights, in the shapes of real models."""

import string
from itertools import chain, islice, product
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from .packers import store_as
from .reference import DEVICE, log_probs, of_tokens, rounded_as

CONTEXT = 8192
# The text on which correctness is measured: a prompt, and then one token that a bias can force.
PROMPT = torch.randint(3, 500, (96,), generator=torch.Generator().manual_seed(0)).tolist()
FORCED = [7] * 16


def _llama(width: int, inner: int, layers: int, vocab: int = 128256) -> dict[str, Any]:
    heads = {
        "num_attention_heads": min(32, width // 16),
        "num_key_value_heads": min(8, width // 32),
    }
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    limits = {"vocab_size": vocab, "max_position_embeddings": CONTEXT}
    return {"model_type": "llama", **limits, **sizes, **heads}


def _codegen(width: int, heads: int, layers: int, vocab: int = 51200) -> dict[str, Any]:
    sizes = {
        "n_embd": width,
        "n_head": heads,
        "n_layer": layers,
        "n_positions": CONTEXT,
        "rotary_dim": min(64, width // heads),
    }
    return {
        "model_type": "codegen",
        "vocab_size": vocab,
        "bos_token_id": 1,
        "eos_token_id": 2,
        **sizes,
    }


def _gpt_oss(width: int, heads: int, experts: int, layers: int, vocab: int) -> dict[str, Any]:
    return {
        "model_type": "gpt_oss",
        "hidden_size": width,
        "intermediate_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 8,
        "num_local_experts": experts,
        "num_hidden_layers": layers,
        "vocab_size": vocab,
    }


SHAPES = {
    "llama-8b": _llama(4096, 14336, 32),
    "codegen-2b": _codegen(2560, 32, 32),
    "llama-1b": _llama(2048, 8192, 16),
    # Four of gpt-oss-20b's 24 layers. The reference has to fit as floats.
    "gpt-oss-cut": _gpt_oss(2880, 64, 32, 4, 201088),
}
# With the usual small weights, so narrow a model finds all tokens alike, and no error would show.
_LARGE_WEIGHTS = {"initializer_range": 0.1}
TINY = {
    "llama-tiny": _llama(64, 128, 2, 512) | _LARGE_WEIGHTS,
    "codegen-tiny": _codegen(64, 4, 2, 512) | _LARGE_WEIGHTS,
    "gpt-oss-tiny": _gpt_oss(64, 8, 4, 2, 512) | _LARGE_WEIGHTS,
}
_CONFIGS = (
    SHAPES
    | TINY
    | {"codegen-350m": _codegen(1024, 16, 20), "llama-instant": _llama(32, 64, 1, 1024)}
)
DTYPES = {"bf16": torch.bfloat16}
DTYPES |= dict.fromkeys(("fp16", "int8", "int8-weights", "int4", "nf4"), torch.float16)
# The formats that are measured as checkpoints, in bf16, and the kind of shape that has each.
STORED = {"AWQ": "llama", "FP8 by row": "llama", "NVFP4": "llama", "MXFP4": "gpt-oss"}
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def is_measured_in(shape: str, precision: str) -> bool:
    if precision in STORED:
        return shape.startswith(STORED[precision])
    return not shape.startswith("gpt-oss")  # it is published only in MXFP4


def _tokenizer(vocab_size: int) -> PreTrainedTokenizerFast:
    """Byte-level, as Llama 3's. It reads ASCII by the character, and the rest are made-up words.

    So whatever a random model writes is whole characters, and nearly always a word.
    """
    special = ["<pad>", "<s>", "</s>"]
    space = "Ġ"  # as a byte-level vocabulary writes it
    characters = space + string.ascii_letters + string.digits + string.punctuation
    words = (space + "".join(letters) for letters in product(string.ascii_lowercase, repeat=4))
    tokens = islice(chain(special, characters, words), vocab_size)
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=_CHAT_TEMPLATE,
    )


def _text_log_probs(model: Any, precision: str) -> Tensor:
    scored = PROMPT[1:] + FORCED
    with rounded_as(model, precision):
        return of_tokens(log_probs(model, PROMPT[:1], scored), scored)


def save_model(shape: str, folder: Path, dtype: torch.dtype = torch.float16) -> Any:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        config = AutoConfig.for_model(**_CONFIGS[shape])
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    model.save_pretrained(folder)
    _tokenizer(config.vocab_size).save_pretrained(folder)
    return model


def save_random(shape: str, folder: Path) -> dict[str, Tensor]:
    """Saves a checkpoint unless it is there. Returns the text's log-probs for each precision."""
    expected = folder / "expected.pt"  # written last
    if not expected.exists():
        model = save_model(shape, folder)
        torch.save({name: _text_log_probs(model, name) for name in DTYPES}, expected)
    return torch.load(expected)


def save_stored(shape: str, form: str, folder: Path) -> Tensor:
    """Saves a checkpoint in one of the packers' formats, and returns the text's log-probs."""
    model = save_model(shape, folder, torch.bfloat16)
    store_as(form, model, folder)
    return _text_log_probs(model.half(), "fp16")
