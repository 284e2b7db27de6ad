"""Sizes a runner's steps and its cache to the memory that the weights have left."""

from array import array
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

import torch

from ...api.errors import SetupError
from ...api.settings import Settings, format_size, parse_size
from ...kernels.blocks import BLOCK_SIZE, blocks_for
from ...model.machine import free_memory, give_back_memory
from ...model.placement import most_logit_rows, sampler_bytes
from ..cache_spec import CacheConfig
from ..runners.runner import Runner
from ..step import Chunk, ForwardInput

_SMALLEST_BUDGET = 64
_CPU_CACHE = 4 << 30  # the OS backs it lazily, so several models may each count on the same memory


def size_cache(runner: Runner, settings: Settings, vocab_size: int) -> CacheConfig:
    loaded, specs = runner.loaded, runner.cache_specs
    block_bytes: Counter[torch.device] = Counter()
    for spec in specs:
        block_bytes[torch.device(spec.device)] += spec.block_bytes
    free = {device: free_memory(device) for device in block_bytes}
    if loaded.device.type == "cuda" and loaded.device in free:
        free[loaded.device] -= sampler_bytes(settings, vocab_size)
        # torch still holds the trial step's peak. The graphs need as much again, in their own pool.
        free[loaded.device] -= torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return CacheConfig(specs, count_blocks(settings, block_bytes, free, loaded.context))


def fit_budget(runner: Runner, settings: Settings, budget: int) -> int:
    """Try the largest step. If it runs out of memory, halve a budget that the user did not set."""
    loaded, wanted = runner.loaded, budget
    while True:
        rows = min(budget, most_logit_rows(settings))
        with suppress(torch.OutOfMemoryError):
            runner.forward(largest_step(budget, rows, loaded.context))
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


def count_blocks(
    settings: Settings,
    block_bytes: Mapping[torch.device, int],
    free: Mapping[torch.device, int],
    context: int,
) -> int:
    """The cache's size. A block spans all layers, so the tightest device decides."""
    whole = sum(block_bytes.values())
    if settings.kv_cache_memory:
        blocks = parse_size(settings.kv_cache_memory) // whole
        for device, size in block_bytes.items():
            if (excess := blocks * size - free[device]) > 0:
                raise SetupError(
                    f"the KV cache is {format_size(excess)} too large for {device}; "
                    "lower --kv-cache-memory"
                )
    else:
        blocks = settings.max_sequences * blocks_for(context)
        for device, size in block_bytes.items():
            if device.type == "cpu":
                room = min(free[device] / 2, max(_CPU_CACHE, size * blocks_for(context)))
            else:
                room = free[device] * 0.9
            blocks = min(blocks, int(room // size))
    if blocks < 1:
        raise SetupError(
            f"no room for the KV cache, which needs {format_size(whole)} for {BLOCK_SIZE} tokens; "
            "raise --kv-cache-memory, or lower --max-memory or --max-batch-tokens"
        )
    return blocks


def largest_step(budget: int, rows: int, context: int) -> ForwardInput:
    """The worst case: `budget` tokens at the end of full contexts, `rows` of them with logits."""
    chunks, table = [], array("q", [0] * blocks_for(context))
    while budget:
        count = min(budget, context)
        wanted = min(rows, count)
        chunks.append(Chunk([0] * count, context - count, wanted, table))
        budget, rows = budget - count, rows - wanted
    return ForwardInput.of(chunks)
