"""Checkpoints with random weights, in the shapes of real models."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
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


SHAPES = {
    "llama-8b": _llama(4096, 14336, 32),
    "codegen-2b": _codegen(2560, 32, 32),
    "llama-1b": _llama(2048, 8192, 16),
}
TINY = {"llama-tiny": _llama(64, 128, 2, 512), "codegen-tiny": _codegen(64, 4, 2, 512)}
DTYPES = {"bf16": torch.bfloat16, **dict.fromkeys(("fp16", "int8", "int8-weights"), torch.float16)}


def _rounded(weight: Tensor, group: int, scale_dtype: torch.dtype) -> Tensor:
    """The weight after a round trip through int8, with one scale for each `group` inputs."""
    groups = weight.float().view(len(weight), -1, group)
    scales = (groups.abs().amax(2, keepdim=True) / 127).to(scale_dtype)
    return ((groups / scales).round().clamp(-127, 127) * scales).view_as(weight).to(weight)


def _log_probs(model: Any, precision: str) -> Tensor:
    """Of the text, from the stock model in fp16, with its weights rounded as in the precision.

    A deep random model amplifies the rounding to int8, which would hide a kernel's own error.
    """

    def round_weight(layer: nn.Linear, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        if precision == "int8-weights":
            return linear(*inputs, _rounded(layer.weight, 64, torch.float16), layer.bias)
        if precision == "int8" and layer is not model.lm_head:
            return linear(
                *inputs, _rounded(layer.weight, layer.in_features, torch.float32), layer.bias
            )
        return output

    text = torch.tensor(PROMPT + FORCED, device=DEVICE)
    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_hook(round_weight))
        log_probs = model(text[None]).logits[0, :-1].float().log_softmax(-1)
    return log_probs.gather(1, text[1:, None])[:, 0].cpu()


@torch.no_grad()
def save_random(shape: str, folder: Path) -> dict[str, Tensor]:
    """Saves a checkpoint unless it is there. Returns the text's log-probs for each precision."""
    expected = folder / "expected.pt"  # written last
    if not expected.exists():
        torch.manual_seed(0)
        with torch.device(DEVICE):
            config = AutoConfig.for_model(**(SHAPES | TINY)[shape])
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()
        model.save_pretrained(folder)
        words = ["?", "a", *map(str, range(2, config.vocab_size))]
        vocabulary = models.WordLevel({word: i for i, word in enumerate(words)}, "?")
        PreTrainedTokenizerFast(tokenizer_object=Tokenizer(vocabulary)).save_pretrained(folder)
        torch.save({precision: _log_probs(model, precision) for precision in DTYPES}, expected)
    return torch.load(expected)
