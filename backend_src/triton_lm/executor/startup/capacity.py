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
from ..runners.hybrid import HybridRunner
from ..runners.runner import Runner
from ..step import Chunk, ForwardInput

_Sizes = Mapping[torch.device, int]  # in bytes
_SMALLEST_BUDGET = 64
_CPU_CACHE = 4 << 30  # the OS backs it lazily, so several models may each count on the same memory


def size_cache(runner: Runner, settings: Settings, vocab_size: int, share: float) -> CacheConfig:
    loaded, specs = runner.loaded, runner.cache_specs
    block_bytes, state_bytes = Counter[torch.device](), Counter[torch.device]()
    for spec in specs:
        block_bytes[torch.device(spec.device)] += spec.block_bytes
        state_bytes[torch.device(spec.device)] += spec.state_bytes
    free = {device: free_memory(device) for device in block_bytes}
    if loaded.device.type == "cuda" and loaded.device in free:
        free[loaded.device] -= sampler_bytes(settings, vocab_size)
        # torch still holds the trial step's peak. The graphs need as much again, in their own pool.
        free[loaded.device] -= torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    free = {device: int(size * share) for device, size in free.items()}
    if not state_bytes.total():
        longest = loaded.context * CacheConfig(specs, 0).contexts_per_sequence
        return CacheConfig(specs, count_blocks(settings, block_bytes, free, longest))
    slots = min(
        settings.max_sequences * (2 if settings.prefix_cache else 1),
        _count_states(settings, +state_bytes, free, share=0.5 if block_bytes.total() else 1),
    )
    running = min(settings.max_sequences, slots - (slots // 4 if settings.prefix_cache else 0))
    states = {device: slots * size for device, size in state_bytes.items()}
    blocks = count_blocks(settings, block_bytes, free, loaded.context, states)
    return CacheConfig(specs, blocks, running, slots - running)


def _count_states(
    settings: Settings, state_bytes: Counter[torch.device], free: _Sizes, share: float
) -> int:
    """How many sequences' states fit in this share of the cache's memory."""
    if settings.kv_cache_memory:
        count = share * parse_size(settings.kv_cache_memory) / state_bytes.total()
    else:
        count = min(share * _room(d, free, 2 * size) / size for d, size in state_bytes.items())
    if count < 1:
        raise SetupError(
            f"no room for the cache, which needs {format_size(int(state_bytes.total() / share))} "
            "for one sequence; raise --kv-cache-memory, or lower --max-memory"
        )
    return int(count)


def _room(device: torch.device, free: _Sizes, one_sequence: int) -> float:
    """The cache's memory on a device, where the user has not set it."""
    if device.type == "cpu":
        return min(free[device] / 2, max(_CPU_CACHE, one_sequence))
    return free[device] * 0.9


def fit_budget(runner: Runner, settings: Settings, budget: int) -> int:
    """Try the largest step. If it runs out of memory, halve a budget that the user did not set."""
    loaded, wanted = runner.loaded, budget
    while True:
        rows = min(budget, most_logit_rows(settings))
        with suppress(torch.OutOfMemoryError):
            runner.forward(largest_step(budget, rows, loaded.context))
            if isinstance(runner, HybridRunner):  # its mixers copy each decoding sequence's state
                decode = Chunk([0], 1, 1, array("q", [0]))
                runner.forward(ForwardInput.of([decode] * min(budget, settings.max_sequences)))
            break
        # A rank cannot try again alone, since the others wait inside the step that it has left.
        if settings.max_batch_tokens or loaded.is_shard or budget <= _SMALLEST_BUDGET:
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
    block_bytes: _Sizes,
    free: _Sizes,
    context: int,
    states: _Sizes | None = None,
) -> int:
    """How many blocks fit beside the `states`. A block spans all layers and so all devices."""
    states = states or {}
    whole, blocks = sum(block_bytes.values()), settings.max_sequences * blocks_for(context)
    if settings.kv_cache_memory:
        if whole:  # a model with no attention uses its blocks only to name prefixes
            blocks = (parse_size(settings.kv_cache_memory) - sum(states.values())) // whole
        for device, size in block_bytes.items():
            if (excess := blocks * size + states.get(device, 0) - free[device]) > 0:
                raise SetupError(
                    f"the KV cache is {format_size(excess)} too large for {device}; "
                    "lower --kv-cache-memory"
                )
    else:
        for device, size in block_bytes.items():
            if size:
                taken = states.get(device, 0)
                room = _room(device, free, size * blocks_for(context) + taken) - taken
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
