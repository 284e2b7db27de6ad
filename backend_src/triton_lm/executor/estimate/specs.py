"""Learns a model's cache as a load does: from one step of its runner, here on the `meta` device."""

from array import array
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ...api.settings import Settings
from ...kernels.reference.sparse import SparseKernels
from ...kernels.sparse import Span
from ...kernels.table import Kernels
from ...layers.edits import Edits
from ...layers.expert_stacks import expert_weights
from ...loading.loaded import LoadedModel
from ...loading.self_check import Unsupported
from ...loading.shards.plan import cut_to_shard
from ...quantization.precision import Precision
from ..cache_spec import CacheConfig, CacheSpec
from ..runners.fallback import FallbackRunner
from ..runners.hybrid import HybridRunner
from ..runners.runner import Runner
from ..startup.selection import packed_runner_for
from ..step import Chunk, ForwardInput
from .outline import Outline

DEVICE = "meta"  # of every spec
_STEP = ForwardInput.of([Chunk([0, 0], 0, 1, array("q", [0]), 0, [0, 0])])


class _WithoutValues(TorchDispatchMode):
    """Answers the questions that a forward asks about values, which `meta` tensors lack."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        aten = torch.ops.aten
        if op in (aten.equal.default, aten._local_scalar_dense.default) and args[0].is_meta:
            return False
        if op is aten.nonzero.default and args[0].is_meta:
            return args[0].new_empty((0, args[0].ndim), dtype=torch.int64)
        return op(*args, **kwargs or {})


def learn_specs(
    outline: Outline, settings: Settings, dtype: torch.dtype, cache_dtype: torch.dtype
) -> tuple[CacheSpec, ...]:
    """For one rank, with activations in `dtype`. It raises if the forward needs true values."""
    model, _ = outline.build()
    head = outline.build_head(model)
    with Edits() as edits, torch.no_grad(), _WithoutValues():
        cut_to_shard(model, outline.splits, settings.tensor_parallel, edits)
        loaded = _as_loaded(model, dtype, outline.context)
        try:
            runner = _after_a_step(loaded)
        except Unsupported:
            return FallbackRunner(loaded, "many").cache_specs
        if isinstance(runner, HybridRunner) and not settings.eager:
            _pack_mixers(runner)
        runner.expect_drafts(settings.speculative_tokens)
        if runner.cache and head and CacheConfig(runner.cache_specs, 0).rewindable:
            of_head = _after_a_step(_as_loaded(head, dtype, outline.context)).cache
            runner.cache.layers += of_head.layers if of_head else []
        if runner.cache and cache_dtype != dtype:
            runner.cache.narrow(cache_dtype)
        return runner.cache_specs


def _as_loaded(model: Any, dtype: torch.dtype, context: int) -> LoadedModel:
    if expert_weights(model):  # the default product reads each expert's count of tokens
        model.set_experts_implementation("batched_mm")
    for weight in model.parameters():
        if weight.is_floating_point():
            weight.data = weight.data.to(dtype)
    kernels = Kernels(attention=lambda _: _attend, convolve=_convolve, recur=_recur)
    kernels.sparse = SparseKernels(_choose, _attend_sparsely)
    device = torch.device(DEVICE)
    return LoadedModel(
        model, Precision("", dtype), dtype, context, device, [DEVICE], kernels=kernels
    )


def _after_a_step(loaded: LoadedModel) -> Runner:
    runner = packed_runner_for(loaded)
    runner.forward(_STEP)
    runner.check_layers()
    return runner


def _pack_mixers(runner: HybridRunner) -> None:
    """The kernels keep states in a form of their own. Sizes that they refuse stay as they were."""
    with suppress(Unsupported), Edits() as edits:
        runner.pack_mixers(0, edits)
        runner.forward(_STEP)
        edits.keep()


# These stand in for kernels, and give only a result's shape.
def _attend(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return query.new_empty((1, query.shape[2], query.shape[1], value.shape[3]))


def _choose(q: Tensor, weights: Tensor, keys: Span, budget: int, most: int) -> Tensor:
    return q.new_empty((len(q), budget), dtype=torch.int32)


def _attend_sparsely(q: Tensor, spans: Sequence[Span], *_: Any) -> Tensor:
    return q.new_empty((*q.shape[:2], spans[0].layer.value_size))


def _convolve(x: Tensor, *_: Any) -> Tensor:
    return x


def _recur(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return v
