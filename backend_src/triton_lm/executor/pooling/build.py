"""Loads a model that pools, and builds its executor."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import torch

from ...api.errors import first_line
from ...api.settings import Settings, format_size
from ...checkpoint.recipe import Recipe
from ...devices.machine import give_back_memory
from ...devices.memory.driver import spare_in_torch
from ...devices.memory.lease import Lease
from ...devices.memory.plan import NoRoomError
from ...kernels.blocks import blocks_for
from ...kernels.cpu.threads import adjust_threads_between_layers
from ...layers.edits import Edits
from ...loading.architectures import has_only_attention
from ...loading.loaded import LoadedModel
from ...loading.pooling import PoolingLoader
from ...loading.self_check import Unsupported
from ...loading.upcast import upcast, widen_matrices
from ...logs import log
from ..cache_spec import CacheConfig, CacheSpec
from ..interface import ExecutorInfo
from ..startup.build import starting_up
from .check import LENGTHS, PoolingCheck
from .executor import PoolingExecutor
from .fast_paths import add_fast_paths
from .pooler import Pooler, embedder
from .runners import OneByOne, Packed


@contextmanager
def open_pooling_executor(
    settings: Settings, model_dir: str, name: str
) -> Iterator[PoolingExecutor]:
    """Submit on this thread. `name` is for other models' logs and errors."""
    with ExitStack() as resources:
        with starting_up(settings):
            loader = PoolingLoader(settings, model_dir, resources)
            lease = resources.enter_context(closing(Lease(name, loader.start_devices(), ())))
            with lease.loading():
                executor = _build(loader.load(lease), loader.recipe, settings, lease)
        yield executor


def _build(
    loaded: LoadedModel, recipe: Recipe, settings: Settings, lease: Lease
) -> PoolingExecutor:
    budget = settings.max_batch_tokens or loaded.platform.pooling_budget
    pooler = embedder(recipe, loaded.device) if recipe.pooling else None
    stock = OneByOne(loaded, pooler)
    check = _first_check(loaded, stock)
    runner = _packed(loaded, pooler, check, _scratch_blocks(loaded, settings, budget)) or stock
    if not settings.eager:
        add_fast_paths(loaded, runner, check, budget, settings.max_sequences)
    _claim_memory(loaded, runner, check, budget, lease)
    # The engine's blocks take no memory, and a prompt can be neither split nor reused.
    spec = CacheSpec(str(loaded.device), block_bytes=0)
    info = ExecutorInfo(
        precision=loaded.precision.name,
        vocab_size=check.vocab_size,
        model_context=loaded.context,
        generation_config={},
        cache=CacheConfig((spec,), settings.max_sequences * blocks_for(loaded.context)),
        token_budget=budget,
        cheap_tokens=loaded.platform.cheap_tokens,
        asynchronous=loaded.platform.is_asynchronous and isinstance(runner, Packed),
        fallbacks=loaded.fallbacks,
        pooled_size=check.pooled_size,
    )
    if loaded.device.type == "cpu":
        adjust_threads_between_layers(loaded.model)
    log.info(
        "task %s, precision %s, placement %s, runner %s, weights %s, context %d",
        settings.task,
        info.precision,
        loaded.device,
        runner.name,
        format_size(loaded.model.get_memory_footprint()),
        info.context,
    )
    return PoolingExecutor(loaded, runner, info)


def _scratch_blocks(loaded: LoadedModel, settings: Settings, budget: int) -> int:
    """For the largest step of traffic or of the load. Each text starts a new block."""
    most_tokens = max(budget + loaded.context, sum(LENGTHS))
    most_texts = max(min(budget, settings.max_sequences), budget // loaded.context + len(LENGTHS))
    return blocks_for(most_tokens) + most_texts + 1  # the last is for a graph's padding


def _first_check(loaded: LoadedModel, stock: OneByOne) -> PoolingCheck:
    """On a CPU, 16-bit weights first get fp32 activations, if the model runs that way."""
    if loaded.half_dtype:
        try:
            with Edits() as edits:
                upcast(loaded, loaded.half_dtype, edits)
                check = PoolingCheck(loaded, stock)
                edits.keep()
                return check
        except Exception as error:
            if loaded.dtype != torch.float32:
                loaded.fall_back(
                    f"computing in 16 bits, which is slow on a CPU: {first_line(error)}"
                )
        widen_matrices(loaded)
    return PoolingCheck(loaded, stock)


def _packed(
    loaded: LoadedModel, pooler: Pooler | None, check: PoolingCheck, num_blocks: int
) -> Packed | None:
    try:
        if not has_only_attention(loaded.model):
            raise Unsupported("it has a decoder, convolutions or recurrent layers")
        with Edits() as edits:
            runner = Packed(loaded, pooler or check.find_head(), num_blocks, edits)
            check.require(runner)
            edits.keep()
            return runner
    except Exception as error:  # a model that we do not fit may fail in any way
        reason = f"for {loaded.model.config.model_type}: {first_line(error)}"
        loaded.fall_back(f"using the fallback runner, one text at a time, {reason}")
        return None


def _claim_memory(
    loaded: LoadedModel, runner: Packed | OneByOne, check: PoolingCheck, budget: int, lease: Lease
) -> None:
    """Tell other models on the GPU what this one holds. torch keeps what a large step took."""
    give_back_memory()
    working = 0
    if loaded.platform.has_own_memory:
        num_texts = math.ceil(budget / loaded.context)
        try:
            runner.run(check.random_texts([loaded.context] * num_texts))
        except torch.OutOfMemoryError:
            raise NoRoomError(
                f"a step of {num_texts * loaded.context} tokens does not fit in the GPU's memory "
                "beside the weights; lower --max-model-len or --max-batch-tokens"
            ) from None
        working = spare_in_torch(loaded.device)
    weights = loaded.model.get_memory_footprint()
    holder = replace(lease.blank, weights=weights, working=working, allocated=working)
    lease.publish({loaded.places[0]: holder})
