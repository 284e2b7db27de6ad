"""`triton-lm verify`: a stamped model's own settings, beside plain transformers in fp32."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from ..api.errors import RequestError, SetupError, first_line
from ..api.output import Output
from ..api.request import Request
from ..api.settings import Settings
from ..checkpoint.hub import fetch
from ..devices.machine import give_back_memory
from ..executor.interface import ExecutorInfo
from ..frontend.engine import complete, open_engine
from ..loading.adapter_names import named_for
from ..loading.architectures import auto_class
from ..quantization.precision import traits_of
from .config import read_stamp

PROMPTS = (
    "The lighthouse keeper climbed the stairs every evening, lit the lamp, and wrote down the "
    "weather in a book that nobody else had ever read. One night in November he",
    'def mean(values):\n    """Return the average of a list of numbers."""\n    if not values:\n'
    "        raise ValueError('no values')\n    return",
    "Water boils at a lower temperature on a high mountain than at the coast, because",
    "Translate to German: The train to the city leaves at seven in the morning.",
)
NEW_TOKENS = 24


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
    is_prequantized: bool  # the reference then has the same quantized weights

    def distance(self) -> str:
        """How far the output is from the reference's."""
        change = self.perplexity / self.reference_perplexity - 1
        figures = (
            f"{self.agreement:.1%} of the tokens agree, logprobs are off by {self.mean_error:.2g} "
            f"on average, and the perplexity changes by {change:+.1%}"
        )
        if self.is_prequantized:
            return (
                f"against transformers on the same quantized weights, {figures}. "
                "What quantizing them cost is not measured"
            )
        return f"against the original in fp32, {figures}"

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


def verify(model_dir: Path, version: int | None = None) -> None:
    reports = measure(model_dir, version)
    for lora, report in reports.items():
        print(
            (f"\nLoRA              {lora}\n" if lora else "")
            + f"precision         {report.precision}\n"
            f"token agreement   {report.agreement:.1%}\n"
            f"logprob error     mean {report.mean_error:.2g}, max {report.max_error:.2g}\n"
            f"perplexity        {report.perplexity:.3f}, "
            f"transformers {report.reference_perplexity:.3f}\n"
            f"sample            {report.sample!r}"
        )
        if problem := report.problem():
            raise SetupError(f"with the LoRA {lora!r}, {problem}" if lora else problem)
    worst = max(reports.values(), key=lambda report: report.mean_error)
    print(f"verified: within the bounds of {worst.precision}; {worst.distance()}")


def measure(model_dir: Path, version: int | None = None) -> dict[str, Report]:
    """A report for the base model, under "", and one for each LoRA."""
    model_dir = model_dir.absolute()
    settings = read_stamp(model_dir, version).source
    if not isinstance(settings, Settings):
        return measure(model_dir.parent / settings, version)
    info, prompts, outputs = _run_engine(settings, model_dir)
    give_back_memory()
    model = _reference(settings, model_dir, info.vocab_size)
    reports = {"": _compare(model, info, prompts, outputs[""])}
    for name, source, revision in settings.lora:
        adapted = _with_adapter(model, fetch(source, revision, str(model_dir)))
        reports[name] = _compare(adapted, info, prompts, outputs[name])
        adapted.unload()
    return reports


@torch.no_grad()
def _compare(
    model: Any, info: ExecutorInfo, prompts: list[list[int]], outputs: list[Output]
) -> Report:
    ours: list[float] = []
    theirs: list[float] = []
    agreed: list[bool] = []
    text: list[int] = []  # which of them score the prompts
    for prompt, output in zip(prompts, outputs, strict=True):
        tokens = output.prompt[1:] + output.tokens
        new = [token.id for token in output.tokens]
        if model.config.is_encoder_decoder:
            config = model.generation_config
            start = [config.decoder_start_token_id, config.forced_bos_token_id]
            fed = [token for token in start if token is not None] + new[:-1]
            logits = model(
                input_ids=torch.tensor([prompt]), decoder_input_ids=torch.tensor([fed])
            ).logits
        else:
            logits = model(input_ids=torch.tensor([prompt + new[:-1]])).logits
        log_probs = logits[0, -len(tokens) :].float().log_softmax(-1)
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
        outputs[-2].text,
        bool(getattr(model.config, "quantization_config", None)),
    )


def _run_engine(
    settings: Settings, model_dir: Path
) -> tuple[ExecutorInfo, list[list[int]], dict[str, list[Output]]]:
    """The prompts, and their outputs by LoRA. All of them run in one batch."""
    names = ["", *(lora.name for lora in settings.lora)]
    with open_engine(settings, str(model_dir)) as engine:
        info = engine.core.executor.info
        half = engine.core.context // 2
        prompts = [engine.inputs.prompts.encode(Request(text_input=p)).ids[:half] for p in PROMPTS]
        requests = [
            Request(
                input_ids=tuple(prompt),
                lora_name=name,
                max_tokens=min(NEW_TOKENS, half),
                temperature=0,
                num_top_log_probs=1,
                return_prompt_log_probs=not info.cache.has_encoder,
            )
            for prompt in prompts
            for name in names
        ]
        try:
            outputs = [row[0] for row in complete(engine, requests)]
        except RequestError as error:
            raise SetupError(str(error)) from None
        return info, prompts, {name: outputs[i :: len(names)] for i, name in enumerate(names)}


def _reference(settings: Settings, model_dir: Path, vocab_size: int) -> Any:
    """On the CPU, and with nothing of our loading code but the class and an adapter's names."""
    folder = fetch(settings.checkpoint, settings.revision, str(model_dir))
    trust = settings.trust_remote_code
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust)
        model = auto_class(config).from_pretrained(
            folder,
            dtype=torch.float32,
            device_map="cpu",
            attn_implementation="eager",
            trust_remote_code=trust,
            use_kernels=False,
        )
        if settings.adapter:
            adapter = fetch(settings.adapter, settings.adapter_revision, str(model_dir))
            if vocab_size != model.config.get_text_config(decoder=True).vocab_size:
                model.resize_token_embeddings(vocab_size)  # the adapter brings the new rows
            model = _with_adapter(model, adapter)
    except Exception as error:
        raise SetupError(
            f"transformers cannot load the fp32 reference: {first_line(error)}"
        ) from None
    return model


def _with_adapter(model: Any, folder: Path) -> Any:
    """PEFT's own forward, which merges nothing."""
    from peft import PeftModel

    with named_for(model, str(folder)) as renamed:
        return PeftModel.from_pretrained(model, renamed, torch_device="cpu")
