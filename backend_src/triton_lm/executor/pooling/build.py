"""Loads a model that pools, and builds its executor."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

import torch

from ...api.errors import first_line
from ...api.settings import Settings, format_size
from ...checkpoint.recipe import Recipe
from ...devices.machine import give_back_memory
from ...devices.memory.lease import Lease
from ...fusions import FUSIONS
from ...fusions.encoders import ENCODER_FUSIONS
from ...kernels.blocks import blocks_for
from ...kernels.cpu.threads import adjust_threads_between_layers
from ...layers.edits import Edits
from ...layers.experts import experts_of
from ...loading.loaded import LoadedModel
from ...loading.pooling import PoolingLoader
from ...loading.upcast import upcast, widen_matrices
from ...logs import log
from ..cache_spec import CacheConfig, CacheSpec
from ..interface import ExecutorInfo
from ..startup.build import starting_up
from ..startup.fast_paths import add_if_right, use_experts, use_matmul
from .check import LENGTHS, PoolingCheck
from .executor import PoolingExecutor
from .pooler import Pooler, embedder
from .runners import OneByOne, Packed

_KERNELS = ("attention", "gelu", "norm", "rotary", "silu_gate")  # of the table, beside the products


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
        give_back_memory()
        yield executor


def _build(
    loaded: LoadedModel, recipe: Recipe, settings: Settings, lease: Lease
) -> PoolingExecutor:
    budget = settings.max_batch_tokens or loaded.platform.token_budget
    pooler = embedder(recipe, loaded.device) if recipe.pooling else None
    runner: Packed | OneByOne = OneByOne(loaded, pooler)
    check = _first_check(loaded, OneByOne(loaded, pooler))
    # A text that is longer than the budget gets a step to itself. Each text starts a new block.
    num_blocks = blocks_for(max(budget, loaded.context, sum(LENGTHS)))
    num_blocks += min(budget, settings.max_sequences) + len(LENGTHS)
    runner = _packed(loaded, pooler, check, num_blocks) or runner
    if not settings.eager:
        _add_fast_paths(loaded, runner, check)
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
        with Edits() as edits:
            runner = Packed(loaded, pooler or check.find_head(), num_blocks, edits)
            check.require(runner)
            edits.keep()
            return runner
    except Exception as error:  # a model that we do not fit may fail in any way
        reason = f"for {loaded.model.config.model_type}: {first_line(error)}"
        loaded.fall_back(f"using the fallback runner, one text at a time, {reason}")
        return None


def _add_fast_paths(loaded: LoadedModel, runner: Packed | OneByOne, check: PoolingCheck) -> None:
    add = partial(add_if_right, loaded, partial(check.require, runner))
    products = loaded.precision.traits.cpu_products
    kernels = loaded.platform.kernels(loaded.device, loaded.dtype, products)
    entries = {f"the {x} kernel": partial(_use, x, kernels[x]) for x in _KERNELS if x in kernels}
    add({**FUSIONS, **ENCODER_FUSIONS, **entries})
    if "experts" in kernels and experts_of(loaded.model):
        add({"the experts kernel": partial(use_experts, kernels["experts"])})
    if matmul := kernels.get("matmul"):  # last, since fusions need the weights as they were
        if loaded.platform.repacks_weights and products != "fp32":
            check.allow_rounding_to(torch.float16)  # int16 products round a little less
        add({"the matmul kernel": partial(use_matmul, matmul)})
        if loaded.kernels.matmul is not matmul:
            widen_matrices(loaded)


def _use(name: str, kernel: Any, loaded: LoadedModel, edits: Edits) -> None:
    edits.set(loaded.kernels, name, kernel)
