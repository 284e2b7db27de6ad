"""Readies a chosen runner for traffic: sizes its steps and its cache, and records its graphs."""

import logging
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from typing import NamedTuple

import torch

from ..attention.reference import attend as reference
from ..attention.step import Step, lay_out
from ..errors import SetupError, first_line
from ..scheduling.sequence import PAGE_SIZE, Batch, Chunk, Sequence, pages_for
from ..settings import Settings, format_size, parse_size
from ..transfer import Upload
from .choosing import Choice, drop_kernels
from .experts import recordable_experts
from .graphs import CPU_BUCKETS, CUDA_BUCKETS, Graphs
from .machine import free_memory, give_back_memory
from .packed import PackedRunner
from .placement import most_logit_rows, sampler_bytes
from .probe import relative_error
from .runner import Runner

log = logging.getLogger("triton_lm")

_BUDGETS = {"cpu": 256, "cuda": 2048}  # tokens in a step
_SMALLEST_BUDGET = 64
_CPU_CACHE = 4 << 30  # the OS backs it lazily, so several models may each count on the same memory


class Capacity(NamedTuple):
    pages: int  # in the cache
    budget: int  # the most tokens in a step


def prepare(choice: Choice, settings: Settings) -> Capacity:
    runner, loaded = choice.runner, choice.runner.loaded
    on_gpu = loaded.device.type == "cuda"
    budget = settings.max_batch_tokens or _BUDGETS[loaded.device.type]
    give_back_memory()
    if on_gpu and isinstance(runner, PackedRunner):
        compile_kernels(runner)
        # torch keeps what the step needed at its peak, so that no longer counts as free.
        budget = fit_budget(runner, settings, budget)
    free = {device: free_memory(device) for device in runner.page_bytes}
    if on_gpu and loaded.device in free:
        free[loaded.device] -= sampler_bytes(settings, choice.vocab_size)
    pages = count_pages(settings, runner.page_bytes, free, loaded.context)
    if isinstance(runner, PackedRunner):
        runner.cache.resize(pages)
        if reason := _why_no_graphs(runner, settings):
            log.info("decode graphs are off: %s", reason)
        else:
            record_graphs(runner, choice, budget)
    return Capacity(pages, budget)


def compile_kernels(runner: PackedRunner) -> None:
    """Run each variant of the CUDA attention kernel now. Compiling one would stall traffic."""
    if set(runner.cache.attends) == {reference}:
        return
    from ..attention.cuda import VARIANT_STEPS

    loaded = runner.loaded
    try:
        for sequences, tokens in VARIANT_STEPS:
            count = min(tokens, loaded.context)
            sequence = Sequence([0] * count, count, pages=[0] * pages_for(count))
            runner.forward(Batch((Chunk(sequence, 0, count),) * sequences), Upload(loaded.device))
    except Exception as error:
        drop_kernels(runner, error)


def fit_budget(runner: Runner, settings: Settings, budget: int) -> int:
    """Try the largest step. If it runs out of memory, halve a budget that the user did not set."""
    loaded, wanted = runner.loaded, budget
    while True:
        rows = min(budget, most_logit_rows(settings))
        with suppress(torch.OutOfMemoryError):
            runner.forward(largest_batch(budget, rows, loaded.context), Upload(loaded.device))
            break
        if settings.max_batch_tokens or budget <= _SMALLEST_BUDGET:
            raise SetupError(
                f"a step of {budget} tokens does not fit in the GPU's memory beside the weights; "
                "lower --max-batch-tokens, --max-sequences or --max-memory"
            )
        budget //= 2
        give_back_memory()
    if budget < wanted:
        loaded.fall_back(f"steps take {budget} tokens at most, as {wanted} ran out of memory")
    return budget


def count_pages(
    settings: Settings,
    page_bytes: Mapping[torch.device, int],
    free: Mapping[torch.device, int],
    context: int,
) -> int:
    """The pool's size. A page spans all layers, so the tightest device decides."""
    whole = sum(page_bytes.values())
    if settings.kv_cache_memory:
        pages = parse_size(settings.kv_cache_memory) // whole
        for device, size in page_bytes.items():
            if (excess := pages * size - free[device]) > 0:
                raise SetupError(
                    f"the KV cache is {format_size(excess)} too large for {device}; "
                    "lower --kv-cache-memory"
                )
    else:
        pages = settings.max_sequences * pages_for(context)
        for device, size in page_bytes.items():
            if device.type == "cpu":
                room = min(free[device] / 2, max(_CPU_CACHE, size * pages_for(context)))
            else:
                room = free[device] * 0.9
            pages = min(pages, int(room // size))
    if pages < 1:
        raise SetupError(
            f"no room for the KV cache, which needs {format_size(whole)} for {PAGE_SIZE} tokens; "
            "raise --kv-cache-memory, or lower --max-memory or --max-batch-tokens"
        )
    return pages


def largest_batch(budget: int, rows: int, context: int) -> Batch[Sequence]:
    """`budget` tokens, `rows` of them with logits, that end full contexts held in page 0."""
    chunks = []
    while budget:
        count = min(budget, context)
        wanted = min(rows, count)
        sequence = Sequence([0] * context, context - wanted, pages=[0] * pages_for(context))
        chunks.append(Chunk(sequence, context - count, context))
        budget, rows = budget - count, rows - wanted
    return Batch(tuple(chunks))


def _why_no_graphs(runner: PackedRunner, settings: Settings) -> str:
    if settings.eager:
        return "eager is set"
    if runner.loaded.spread:
        return "the weights are offloaded or on several devices"
    if reference in runner.cache.attends:
        return "no attention kernel covers this model here"
    return ""


def record_graphs(runner: PackedRunner, choice: Choice, budget: int) -> None:
    """Give the runner graphs, if each one repeats what the eager step computes."""
    loaded, cache = runner.loaded, runner.cache
    on_gpu = loaded.device.type == "cuda"
    wanted = [size for size in (CUDA_BUCKETS if on_gpu else CPU_BUCKETS) if size <= budget]
    try:
        with recordable_experts(loaded.model, wanted) if on_gpu else nullcontext(wanted) as buckets:
            graphs = Graphs(
                runner.run, loaded.device, buckets, cache.num_pages, pages_for(loaded.context)
            )
            for bucket in buckets:
                _check_graph(runner, graphs, bucket, choice)
    except Exception as error:
        loaded.fall_back(f"decode graphs are off: {first_line(error)}")
    else:
        runner.graphs = graphs


def _check_graph(runner: PackedRunner, graphs: Graphs, bucket: int, choice: Choice) -> None:
    loaded, cache = runner.loaded, runner.cache
    count = min(bucket, loaded.context, cache.num_pages * PAGE_SIZE)
    generator = torch.Generator().manual_seed(bucket)
    tokens = torch.randint(min(choice.vocab_size, 2000), (count,), generator=generator).tolist()
    batch = Batch((Chunk(Sequence(tokens, 0, pages=list(range(pages_for(count)))), 0, count),))
    padded, plain = lay_out(batch, bucket, cache.num_pages), lay_out(batch)
    got = graphs.replay(bucket, torch.from_numpy(padded.flat).to(loaded.device))[:count]
    expected = runner.run(Step(plain, torch.from_numpy(plain.flat).to(loaded.device)))
    if (error := relative_error(got, expected)) > choice.tolerance:
        raise RuntimeError(f"the graph for {bucket} rows is off by {error:.2g}")
