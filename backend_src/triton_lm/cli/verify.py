"""`triton-lm verify`: a stamped model's own settings, beside plain transformers in fp32."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from .. import start_cache
from ..api.errors import RequestError, SetupError
from ..api.request import Request
from ..api.settings import Settings
from ..checkpoint.configs import MODEL_CONFIG, read_configs
from ..checkpoint.errors import explained
from ..checkpoint.hub import fetch
from ..checkpoint.lora_folder import open_lora_folder
from ..checkpoint.quantization import stored_quantization
from ..devices.machine import give_back_memory
from ..frontend.engine import Engine, complete, open_engine
from ..loading.architectures import auto_class
from ..loading.hub_kernels import forbid_hub_kernels
from .comparison import Report, Run, compare
from .config import read_stamp
from .image_question import ImageAnswer, ask_about_image
from .pins import pin
from .reference import load_reference, with_adapter
from .verify_pooling import verify_pooling

PROMPTS = (
    "The lighthouse keeper climbed the stairs every evening, lit the lamp, and wrote down the "
    "weather in a book that nobody else had ever read. One night in November he",
    'def mean(values):\n    """Return the average of a list of numbers."""\n    if not values:\n'
    "        raise ValueError('no values')\n    return",
    "Water boils at a lower temperature on a high mountain than at the coast, because",
    "Translate to German: The train to the city leaves at seven in the morning.",
)
NEW_TOKENS = 24
# A perplexity needs more text than those. Every Python carries its language reference.
PASSAGES = tuple(
    topics[name]
    for name in ("objects", "execmodel", "exceptions", "types", "import", "class", "calls", "try")
)
_FOLDER_LORAS = 3
_LONGEST_PROMPT = 256  # tokens


class Measures(NamedTuple):
    by_lora: dict[str, Report]  # the base model is under ""
    is_quantized: bool  # the checkpoint, so that the reference has the same rounded weights
    cost: Report | None  # against the original, on the passages
    image: (
        Report | str
    )  # the base model's answer about one, or why a model that takes them gave none


def verify(model_dir: Path, version: int | None = None, original: str | None = None) -> None:
    settings = read_stamp(model_dir, version).source
    if isinstance(settings, Settings) and settings.task != "generate":
        if original is not None:
            raise SetupError(f"--original does not apply when the task is {settings.task}")
        verify_pooling(settings, model_dir.absolute(), PROMPTS)
        return
    by_lora, is_quantized, cost, image = measure(model_dir, version, original)
    for lora, report in by_lora.items():
        if lora:
            print(f"\nLoRA              {lora}")
        print(f"precision         {report.precision}")
        _print_figures(report, "transformers")
        print(f"sample            {report.sample!r}")
        if problem := report.problem():
            raise SetupError(f"with the LoRA {lora!r}, {problem}" if lora else problem)
    if isinstance(image, Report):
        print(f"\nimage             {image.sample!r}")
        _print_figures(image, "transformers")
        if problem := image.problem():
            raise SetupError(f"with an image, {problem}")
    elif image:
        print(f"\nimage             not checked: {image}")
    worst = max(by_lora.values(), key=lambda report: report.mean_error)
    distance = f"against the original in fp32, {(cost or worst).distance()}"
    if cost:
        print(f"\noriginal          {original}, on {cost.num_tokens:,} tokens")
        _print_figures(cost, "original")
    elif is_quantized:
        distance = (
            f"against transformers on the weights as we read them, {worst.distance()}. "
            "Add --original CHECKPOINT to measure what quantizing them cost"
        )
    print(f"verified: within the bounds of {worst.precision}; {distance}")


def _print_figures(report: Report, other: str) -> None:
    print(
        f"token agreement   {report.agreement:.1%}\n"
        f"logprob error     mean {report.mean_error:.2g}, max {report.max_error:.2g}\n"
        f"perplexity        {report.perplexity:.3f}, {other} {report.reference_perplexity:.3f}"
    )


def measure(model_dir: Path, version: int | None = None, original: str | None = None) -> Measures:
    """The engine, the reference and the original are in memory one at a time."""
    model_dir = model_dir.absolute()
    settings = read_stamp(model_dir, version).source
    if not isinstance(settings, Settings):
        return measure(model_dir.parent / settings, version, original)
    forbid_hub_kernels()
    trust = settings.trust_remote_code

    def folder_of(source: str, revision: str) -> Path:
        return fetch(source, revision, str(model_dir))

    folder = folder_of(settings.checkpoint, settings.revision)
    original_folder = None if original is None else _fetch_original(original, folder, trust)
    texts = PASSAGES if original_folder else ()
    loras = {lora.name: folder_of(lora.source, lora.revision) for lora in settings.lora}
    loras = _from_folder(settings, model_dir) | loras
    runs, passages, answer = _run_engine(settings, model_dir, folder, texts, list(loras))
    adapter = folder_of(settings.adapter, settings.adapter_revision) if settings.adapter else None

    def reference(checkpoint: Path, with_images: bool = False) -> Any:
        give_back_memory()
        class_for = partial(auto_class, with_images=with_images)
        return load_reference(checkpoint, adapter, passages.info.vocab_size, trust, class_for)

    cost = compare(reference(original_folder), passages) if original_folder else None
    model = reference(folder, with_images=not passages.info.no_images)
    image = answer if isinstance(answer, str) else answer.compare(model)
    by_lora = {"": compare(model, runs[""])}
    for name, lora_folder in loras.items():
        adapted = with_adapter(model, lora_folder)
        by_lora[name] = compare(adapted, runs[name])
        adapted.unload()
    return Measures(by_lora, bool(stored_quantization(read_configs(folder))), cost, image)


def _from_folder(settings: Settings, model_dir: Path) -> dict[str, Path]:
    """The first few LoRAs of lora_folder, which may have thousands."""
    folder = open_lora_folder(settings, str(model_dir))
    names = folder.names()[:_FOLDER_LORAS] if folder else []
    return {name: model_dir / settings.lora_folder / name for name in names}


def _fetch_original(original: str, checkpoint: Path, trust_remote_code: bool) -> Path:
    source, revision, configs, _ = pin(original, "", MODEL_CONFIG)
    if stored_quantization(configs):
        raise SetupError(f"--original {original!r} is quantized too; give a checkpoint of floats")
    folder = fetch(source, revision)
    with explained("tokenizer"):
        ours, theirs = (
            AutoTokenizer.from_pretrained(path, trust_remote_code=trust_remote_code).get_vocab()
            for path in (checkpoint, folder)
        )
    # A quantizer may add a token for padding.
    if not theirs.items() <= ours.items():
        raise SetupError(
            f"--original {original!r} has another vocabulary; give the checkpoint that the model "
            "was made from"
        )
    return folder


def _run_engine(
    settings: Settings, model_dir: Path, folder: Path, passages: Sequence[str], loras: list[str]
) -> tuple[dict[str, Run], Run, ImageAnswer | str]:
    """The prompts' run for each LoRA, all in one batch. Then the base model's other answers."""
    names = ["", *loras]
    with start_cache.switched_off(), open_engine(settings, str(model_dir)) as engine:
        runs = _run(engine, PROMPTS, names)
        (on_passages,) = _run(engine, passages, [""])
        on_image = ask_about_image(engine, folder, settings.trust_remote_code)
    return dict(zip(names, runs, strict=True)), on_passages, on_image


def _run(engine: Engine, texts: Sequence[str], loras: list[str]) -> list[Run]:
    info = engine.core.executor.info
    half = engine.core.context // 2
    encode = engine.inputs.prompts.encode
    encoded = (encode(Request(text_input=text, tokenize_only=True)) for text in texts)
    prompts = [prompt.ids[: min(half, _LONGEST_PROMPT)] for prompt in encoded]
    requests = [
        Request(
            input_ids=tuple(prompt),
            lora_name=lora,
            max_tokens=min(NEW_TOKENS, half),
            temperature=0,
            num_top_log_probs=1,
            return_prompt_log_probs=not info.cache.has_encoder,
        )
        for prompt in prompts
        for lora in loras
    ]
    try:
        outputs = [row[0] for row in complete(engine, requests)]
    except RequestError as error:
        raise SetupError(str(error)) from None
    return [Run(info, prompts, outputs[i :: len(loras)]) for i in range(len(loras))]
