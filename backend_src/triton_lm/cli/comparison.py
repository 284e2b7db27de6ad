"""How far the engine's outputs are from a reference model's, for `verify`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..api.output import Output
from ..executor.interface import ExecutorInfo
from ..quantization.precision import traits_of


class Run(NamedTuple):
    """What the engine gave for some prompts."""

    info: ExecutorInfo
    prompts: list[list[int]]
    outputs: list[Output]


@dataclass
class Report:
    precision: str
    agreement: float  # how often the reference, given our tokens so far, picks our next one
    mean_error: float
    max_error: float
    perplexity: float
    reference_perplexity: float
    vocab_size: int
    sample: str
    num_tokens: int  # that were compared

    def distance(self) -> str:
        change = self.perplexity / self.reference_perplexity - 1
        return (
            f"{self.agreement:.1%} of the tokens agree, logprobs are off by {self.mean_error:.2g} "
            f"on average, and the perplexity changes by {change:+.1%}"
        )

    def problem(self) -> str:
        most_error, most_disagreement = traits_of(self.precision).bounds
        if not (self.mean_error <= most_error and 1 - self.agreement <= most_disagreement):
            return (
                f"the output diverges by more than {self.precision} explains (mean error "
                f"{most_error}, agreement {1 - most_disagreement:.0%}); try a wider --precision"
            )
        if self.reference_perplexity > self.vocab_size:
            return "it predicts text worse than chance; the weights are damaged or untrained"
        return ""


def compare(model: Any, run: Run) -> Report:
    logits = (_logits(model, *pair) for pair in zip(run.prompts, run.outputs, strict=True))
    return report_on(run.info, run.outputs, logits, sample=run.outputs[-2].text)


@torch.no_grad()
def _logits(model: Any, prompt: list[int], output: Output) -> Tensor:
    new = [token.id for token in output.tokens]
    if model.config.is_encoder_decoder:
        config = model.generation_config
        start = [config.decoder_start_token_id, config.forced_bos_token_id]
        fed = [token for token in start if token is not None] + new[:-1]
        result = model(input_ids=torch.tensor([prompt]), decoder_input_ids=torch.tensor([fed]))
    else:
        result = model(input_ids=torch.tensor([prompt + new[:-1]]))
    logits: Tensor = result.logits[0]
    return logits


def report_on(
    info: ExecutorInfo, outputs: list[Output], all_logits: Iterable[Tensor], sample: str
) -> Report:
    """The reference's logits for an output end with the row that its last token was chosen from."""
    ours: list[float] = []
    theirs: list[float] = []
    agreed: list[bool] = []
    text: list[int] = []  # which of them score the prompts
    for output, logits in zip(outputs, all_logits, strict=True):
        tokens = output.prompt[1:] + output.tokens
        log_probs = logits[-len(tokens) :].float().log_softmax(-1)
        text += range(len(ours), len(ours) + (len(output.prompt[1:]) or len(tokens)))
        for row, token in zip(log_probs, tokens, strict=True):
            ours.append(token.log_prob)
            theirs.append(float(row[token.id]))
            agreed.append(int(row.argmax()) == token.top[0][0])
    errors = [abs(a - b) for a, b in zip(ours, theirs, strict=True)]

    def perplexity(values: list[float]) -> float:
        return math.exp(min(700, -sum(values[i] for i in text) / len(text)))

    return Report(
        info.precision,
        sum(agreed) / len(agreed),
        sum(errors) / len(errors),
        max(errors),
        perplexity(ours),
        perplexity(theirs),
        info.vocab_size,
        sample,
        len(agreed),
    )
