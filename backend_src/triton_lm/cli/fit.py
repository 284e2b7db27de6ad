"""`triton-lm fit`: what a checkpoint would take in each precision, from its config alone."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ..api.errors import SetupError
from ..api.settings import PRECISIONS, Settings, format_size
from ..executor.cache_spec import CacheConfig
from ..executor.estimate.estimator import Estimate, Estimator
from ..executor.estimate.hardware import empty_gpus, this_machine
from ..executor.estimate.outline import open_outline
from ..loading.architectures import quantization_of
from .notes import note

_SHORT_REQUEST = 2048  # in tokens, with the prompt


@contextmanager
def open_estimator(settings: Settings, gpu_sizes: list[int] | None) -> Iterator[Estimator]:
    with ExitStack() as resources:
        if gpu_sizes:
            hardware = empty_gpus(settings, gpu_sizes)
        else:
            hardware = this_machine(settings, resources)
        yield Estimator(open_outline(settings, resources), settings, hardware)


def report(settings: Settings, gpu_sizes: list[int] | None) -> str:
    """A table with a row for each precision, or for the one that the settings choose."""
    with open_estimator(settings, gpu_sizes) as estimator:
        hardware = estimator.hardware
        chosen = estimator.precision(settings.precision)
        precisions = [chosen]
        if settings.precision == "auto" and not chosen.prequantized:
            skipped = ("auto",) if hardware.has_bf16 else ("auto", "bf16")
            precisions = [estimator.precision(name) for name in PRECISIONS if name not in skipped]
        estimates = [estimator.estimate(precision) for precision in precisions]
        cards = [
            f"GPU {gpu} of {format_size(hardware.card_of(gpu).total)}" for gpu in hardware.gpus
        ]
        place = (
            ", ".join(cards) or f"the CPU, with {format_size(hardware.card_of('cpu').free)} free"
        )
    context = estimator.outline.context
    lengths = sorted({min(_SHORT_REQUEST, context), context}) if settings.task == "generate" else []
    header = ["precision", "weights", "cache", *(f"requests of {n:,} tokens" for n in lengths)]
    rows = []
    for estimate in estimates:
        name = estimate.precision.name
        is_auto = settings.precision == "auto" and estimate.precision == chosen
        cells = _outcome(estimate, lengths, settings.max_sequences)
        rows.append([f"{name} (auto)" if is_auto else name, format_size(estimate.weights), *cells])
    title = f"{settings.checkpoint} on {place}"
    return "\n".join([title, "", *_aligned(header, rows), "", *_remarks(estimator, estimates)])


def require_fit(settings: Settings, gpu_sizes: list[int]) -> None:
    """For `build`. Offloading counts as fitting only if the settings ask for it."""
    with open_estimator(settings, gpu_sizes) as estimator:
        estimate = estimator.estimate(estimator.precision(settings.precision))
    name = repr(settings.checkpoint)
    weights = f"{format_size(estimate.weights)} of weights in {estimate.precision.name}"
    may_offload = settings.max_memory or settings.offload_folder or "{" in settings.device_map
    if estimate.refusal:
        raise SetupError(f"{name} does not fit --gpu-memory: {estimate.refusal}")
    if estimate.is_offloaded and not may_offload:
        raise SetupError(
            f"{name} does not fit --gpu-memory, with {weights}; triton-lm fit shows the "
            "precisions that do, and --max-memory allows offloading"
        )
    cache = f" and {format_size(estimate.cache.size)} of cache" if estimate.cache else ""
    note(f"{name} fits, with {weights}{cache}")
    context = estimator.outline.context
    if estimate.cache and (longest := estimate.cache.longest_sequence) < context:
        note(f"the cache limits the context to about {longest:,} of {context:,} tokens")
    for remark in _remarks(estimator, [estimate]):
        note(remark)


def _outcome(estimate: Estimate, lengths: list[int], max_sequences: int) -> list[str]:
    """The cells after the weights."""
    if estimate.refusal:
        return ["does not fit"]
    if estimate.is_offloaded:
        return ["offloaded, and slow"]
    if estimate.unknown:
        return ["unknown"]
    if estimate.cache is None:
        return ["needs none"]
    cache = estimate.cache
    return [format_size(cache.size), *(_requests(cache, n, max_sequences) for n in lengths)]


def _requests(cache: CacheConfig, length: int, max_sequences: int) -> str:
    if cache.longest_sequence < length:
        return f"0 (at most {cache.longest_sequence:,} tokens)"
    return str(min(cache.num_blocks // cache.blocks_for(length), cache.num_states or max_sequences))


def _aligned(header: list[str], rows: list[list[str]]) -> Iterator[str]:
    table = [row + [""] * (len(header) - len(row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        yield "   ".join(map(str.ljust, row, widths)).rstrip()


def _remarks(estimator: Estimator, estimates: list[Estimate]) -> Iterator[str]:
    """What the figures assume, and what they leave out."""
    settings = estimator.settings
    caches = [estimate.cache for estimate in estimates if estimate.cache]
    if all(estimate.refusal for estimate in estimates):
        yield f"The load would fail: {min(estimates, key=lambda each: each.weights).refusal}"
    if caches:
        yield f"At most {settings.max_sequences} requests run at once (--max-sequences)."
    if settings.tensor_parallel > 1:
        yield f"The sizes are for each of the {settings.tensor_parallel} ranks."
    if any(not cache.is_preallocated and not cache.has_encoder for cache in caches):
        yield "It would use the fallback runner, whose cache is only an upper bound."
    if unknown := next((estimate.unknown for estimate in estimates if estimate.unknown), ""):
        yield f"Only a load can size the cache, as the model needs its weights to run: {unknown}"
    if quantization_of(estimator.outline.config):
        yield "The weights' size follows the quantization_config, and not the files."
    if estimator.outline.with_images:
        yield "The vision tower counts, but encoding the largest image takes more from the cache."
    if settings.lora or settings.draft_model:
        yield "LoRAs and the draft model are not counted."
