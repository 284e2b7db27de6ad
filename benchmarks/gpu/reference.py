"""Expected values, from plain transformers."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import AutoModelForCausalLM

from tests.support.rounded import ROUND
from triton_lm.quantization.precision import TRAITS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# For the mean log-probability error, where the reference has the same weights as we do.
ERROR_LIMIT = TRAITS["fp16"].bounds[0]


def stock_model(folder: Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16, device_map=DEVICE)


@torch.no_grad()
def log_probs(model: Any, prompt: Sequence[int], answer: Sequence[int]) -> Tensor:
    """[len(answer), vocab]: the distribution that each token of the answer was chosen from."""

    def row(*ids: int) -> Tensor:
        return torch.tensor([ids], device=model.device)

    if model.config.is_encoder_decoder:
        start = model.config.decoder_start_token_id
        logits = model(row(*prompt), decoder_input_ids=row(start, *answer[:-1])).logits
    else:
        logits = model(row(*prompt, *answer[:-1]), use_cache=False).logits
    return logits[0, -len(answer) :].float().log_softmax(-1).cpu()


def of_tokens(rows: Tensor, tokens: Sequence[int]) -> Tensor:
    return rows[range(len(tokens)), list(tokens)]


def mean_error(got: Sequence[float], expected: Tensor) -> float:
    if len(got) != len(expected):
        raise ValueError(f"{len(got)} log-probabilities came, and {len(expected)} were expected")
    return float((torch.tensor(got) - expected).abs().mean())


@contextmanager
def rounded_as(model: Any, precision: str) -> Iterator[None]:
    """Inside, the model's weights are rounded as in the precision.

    A deep random model amplifies that rounding, which would hide a kernel's own error.
    """

    def round_weight(layer: nn.Linear, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        is_head = layer is model.lm_head
        if precision == "int8-weights":
            weight = _through_int8(layer.weight, 64, torch.float16)
        elif (precision == "int8" and not is_head) or (precision == "int4" and is_head):
            weight = _through_int8_rows(layer.weight)
        elif precision in ("int4", "nf4") and not is_head:
            weight = ROUND[precision](layer.weight)
        else:
            return output
        return linear(*inputs, weight, layer.bias)

    def round_rows(table: nn.Embedding, inputs: tuple[Tensor], rows: Tensor) -> Tensor:
        return _through_int8_rows(rows.flatten(0, -2)).view_as(rows)

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_hook(round_weight))
        if precision == "int4":
            hooks.enter_context(model.get_input_embeddings().register_forward_hook(round_rows))
        yield


def _through_int8(weight: Tensor, group: int, scale_dtype: torch.dtype) -> Tensor:
    """The weight after a round trip, with one scale for each `group` inputs."""
    groups = weight.float().view(len(weight), -1, group)
    scales = (groups.abs().amax(2, keepdim=True) / 127).to(scale_dtype)
    codes = (groups / scales).nan_to_num(0).round().clamp(-127, 127)  # a padding token's row is 0
    return (codes * scales).view_as(weight).to(weight)


def _through_int8_rows(weight: Tensor) -> Tensor:
    return _through_int8(weight, weight.shape[1], torch.float32)
