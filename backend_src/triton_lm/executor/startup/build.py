"""Loads a checkpoint and builds its executor, in the order that the memory needs."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from ...api.errors import SetupError
from ...api.settings import Settings, format_size
from ...kernels.blocks import BLOCK_SIZE
from ...kernels.cpu.threads import AdjustingThreads
from ...model.loaded import LoadedModel
from ...model.loader import CheckpointLoader
from ...model.machine import cpu_limit, frugal_allocation, give_back_memory
from ...model.placement import gpus_for
from ...model.shards.layers import smallest
from ..interface import Executor, ExecutorInfo
from ..local import LocalExecutor
from ..runners.packed import PackedRunner
from ..sampling.sampler import Sampler
from .capacity import fit_budget, size_cache
from .fast_paths import add_fast_paths
from .record import record_graphs
from .selection import choose_runner

log = logging.getLogger("triton_lm")

_TOKEN_BUDGETS = {"cpu": 256, "cuda": 2048}
# Up to this many tokens, a step's time goes to reading the weights and not to arithmetic.
_CHEAP_TOKENS = {"cpu": 9, "cuda": 64}
_DRAFT_MEMORY_SHARE = 0.1


@contextmanager
def open_executor(
    settings: Settings,
    model_dir: str = "",
    memory_share: float = 1,
    loader_class: type[CheckpointLoader] = CheckpointLoader,
) -> Iterator[tuple[LocalExecutor, Any]]:
    """Yields it with the tokenizer. Submit on this thread: each has an OpenMP team of its own.

    A cache whose size is not set is sized as if only `memory_share` of the free memory were there.
    """
    torch.set_num_threads(min(torch.get_num_threads(), cpu_limit()))
    sharing_cores = nullcontext() if gpus_for(settings) else AdjustingThreads()
    with ExitStack() as resources:
        with frugal_allocation(), torch.no_grad(), sharing_cores:
            loader = loader_class(settings, model_dir, resources)
            tokenizer = loader.tokenizer()
            executor = _build(loader.load(), settings, memory_share)
            resources.callback(executor.close)
        give_back_memory()
        _describe(executor)
        yield executor, tokenizer


@contextmanager
def open_draft_executor(settings: Settings, model_dir: str) -> Iterator[tuple[Executor, Any]]:
    """The same for the settings' draft model, which lies on the served model's first device."""
    own = Settings(
        checkpoint=settings.draft_model,
        revision=settings.draft_revision,
        trust_remote_code=settings.trust_remote_code,
        precision=settings.draft_precision,
        device_map=str(next(iter(gpus_for(settings)), "cpu")),
        max_sequences=max(_CHEAP_TOKENS.values()) // 2,  # no more than these ever get drafts
        eager=settings.eager,
    )
    log.info("loading the draft model first")
    with ExitStack() as resources:
        try:
            opened = resources.enter_context(open_executor(own, model_dir, _DRAFT_MEMORY_SHARE))
        except SetupError as error:
            raise SetupError(f"in the draft model: {error}") from error
        yield opened


def _build(loaded: LoadedModel, settings: Settings, memory_share: float) -> LocalExecutor:
    runner, check = choose_runner(loaded)
    if not settings.eager:
        add_fast_paths(runner, check)
    give_back_memory()
    sampler = Sampler(check.vocab_size, settings.max_sequences, loaded.device, loaded.kernels)
    budget = settings.max_batch_tokens or _TOKEN_BUDGETS[loaded.device.type]
    on_gpu = loaded.device.type == "cuda"
    if on_gpu and isinstance(runner, PackedRunner):
        # torch keeps what the step needed at its peak, so that no longer counts as free.
        budget = fit_budget(runner, settings, budget)
    cache = size_cache(runner, settings, check.vocab_size, memory_share)
    if loaded.is_shard:  # rank 0 schedules for all
        budget = smallest(budget, loaded.device)
        cache = replace(cache, num_blocks=smallest(cache.num_blocks, loaded.device))
    runner.allocate(cache)
    if isinstance(runner, PackedRunner) and not settings.eager:
        record_graphs(runner, check, budget, settings.max_sequences)
    if 0 < cache.num_states < settings.max_sequences:
        log.info("the cache has room for the states of %d running sequences", cache.num_states)
    context = min(loaded.context, cache.num_blocks * BLOCK_SIZE // cache.contexts_per_sequence)
    if context < loaded.context:
        log.warning("the KV cache limits the context to %d of %d tokens", context, loaded.context)
    info = ExecutorInfo(
        precision=loaded.precision.name,
        vocab_size=check.vocab_size,
        context=context,
        generation_config=loaded.model.generation_config.to_dict(),
        cache=cache,
        token_budget=budget,
        cheap_tokens=_CHEAP_TOKENS[loaded.device.type],
        # Other forwards copy between the host and the GPU, and so wait for it.
        asynchronous=on_gpu and isinstance(runner, PackedRunner) and not loaded.is_split,
        fallbacks=loaded.fallbacks,
    )
    return LocalExecutor(runner, sampler, info)


def _describe(executor: LocalExecutor) -> None:
    loaded, cache = executor.runner.loaded, executor.info.cache
    log.info(
        "precision %s, placement %s, runner %s, weights %s, cache %d tokens (%s), context %d",
        loaded.precision.name,
        "+".join(f"cuda:{d}" if isinstance(d, int) else d for d in loaded.places),
        executor.runner.name,
        format_size(loaded.model.get_memory_footprint()),
        cache.num_blocks * BLOCK_SIZE,
        format_size(cache.size),
        executor.info.context,
    )
