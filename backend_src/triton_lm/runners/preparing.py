"""Readies a chosen runner for traffic: sizes its cache and records its graphs."""

import logging
from collections.abc import Mapping

import torch

from ..attention.reference import attend as reference
from ..attention.step import Step, lay_out
from ..errors import SetupError, first_line
from ..scheduling.sequence import PAGE_SIZE, Batch, Chunk, Sequence, pages_for
from ..settings import Settings, format_size, parse_size
from ..transfer import Upload
from .choosing import Choice
from .graphs import CPU_BUCKETS, CUDA_BUCKETS, Graphs
from .machine import free_memory, give_back_memory
from .packed import PackedRunner
from .placement import most_logit_rows, sampler_bytes
from .probe import relative_error

log = logging.getLogger("triton_lm")

_CPU_CACHE = 4 << 30  # the OS backs it lazily, so several models may each count on the same memory


def prepare(choice: Choice, settings: Settings, budget: int) -> int:
    """Returns the number of pages in the cache."""
    runner = choice.runner
    give_back_memory()
    free = {device: free_memory(device) for device in runner.page_bytes}
    if runner.loaded.device.type == "cuda":
        rows = min(budget, most_logit_rows(settings))
        if isinstance(runner, PackedRunner):
            # torch keeps what the step needed at its peak, so that no longer counts as free.
            runner.forward(
                largest_batch(budget, rows, runner.loaded.context), Upload(runner.loaded.device)
            )
            free = {device: free_memory(device) for device in free}
        if runner.loaded.device in free:
            free[runner.loaded.device] -= sampler_bytes(settings, choice.vocab_size)
    pages = count_pages(settings, runner.page_bytes, free, runner.loaded.context)
    if isinstance(runner, PackedRunner):
        runner.cache.resize(pages)
        if reason := _why_no_graphs(runner, settings):
            log.info("decode graphs are off: %s", reason)
        else:
            record_graphs(runner, choice.vocab_size, budget)
    return pages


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
    if runner.loaded.precision.traits.reads_on_host:
        return f"{runner.loaded.precision.name} reads a flag on the host in every layer"
    if runner.loaded.spread:
        return "the weights are offloaded or on several devices"
    if reference in runner.cache.attends:
        return "no attention kernel covers this model here"
    return ""


def record_graphs(runner: PackedRunner, vocab_size: int, budget: int) -> None:
    """Give the runner graphs, if each one repeats what the eager step computes."""
    loaded, cache = runner.loaded, runner.cache
    sizes = CUDA_BUCKETS if loaded.device.type == "cuda" else CPU_BUCKETS
    buckets = [size for size in sizes if size <= budget]
    try:
        graphs = Graphs(
            runner.run, loaded.device, buckets, cache.num_pages, pages_for(loaded.context)
        )
        generator = torch.Generator().manual_seed(0)
        for bucket in buckets:
            count = min(bucket, loaded.context, cache.num_pages * PAGE_SIZE)
            tokens = torch.randint(min(vocab_size, 2000), (count,), generator=generator).tolist()
            sequence = Sequence(tokens, 0, pages=list(range(pages_for(count))))
            batch = Batch((Chunk(sequence, 0, count),))
            padded, plain = lay_out(batch, bucket, cache.num_pages), lay_out(batch)
            got = graphs.replay(bucket, torch.from_numpy(padded.flat).to(loaded.device))[:count]
            expected = runner.run(Step(plain, torch.from_numpy(plain.flat).to(loaded.device)))
            if (error := relative_error(got, expected)) > loaded.precision.noise:
                raise RuntimeError(f"the graph for {bucket} rows is off by {error:.2g}")
    except Exception as error:
        log.warning("decode graphs are off: %s", first_line(error))
    else:
        runner.graphs = graphs
