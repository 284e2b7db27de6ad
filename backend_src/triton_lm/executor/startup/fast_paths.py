"""Gives a model its fusions and kernels. One that changes the logits is dropped, and no other."""

from array import array
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from ...api.errors import first_line
from ...devices.machine import give_back_memory
from ...fusions import FUSIONS
from ...kernels.blocks import blocks_for
from ...kernels.reference import attention as reference
from ...layers.edits import Edits
from ...layers.experts import experts_of
from ...loading.loaded import LoadedModel
from ...loading.repack import repack
from ...loading.self_check import SelfCheck
from ...loading.upcast import widen_matrices
from ...quantization.precision import Precision
from ..runners.paged_cache import PagedCache
from ..runners.runner import Runner
from ..runners.sparse.runner import SparseRunner
from ..step import Chunk, ForwardInput
from .mixer_kernels import add_mixer_kernels
from .sampler_check import SAMPLER_KERNELS, require_like_reference
from .selection import in_steps, take_one_step
from .sparse_check import check_sparse_kernels

FastPath = Callable[[LoadedModel, Edits], None]


def add_fast_paths(runner: Runner, check: SelfCheck) -> None:
    loaded = runner.loaded
    platform = loaded.platform
    products = loaded.precision.traits.cpu_products
    kernels = platform.kernels(loaded.device, loaded.dtype, products)
    fusions = {} if loaded.has_accelerate_hooks else FUSIONS
    matmul = kernels.pop("matmul", None)
    experts = kernels.pop("experts", None)
    fp8 = kernels.pop("fp8", None)
    entries = {f"the {name} kernel": partial(_use, check, name, kernels[name]) for name in kernels}
    _add_checked(runner, check, {**fusions, **entries})
    add_mixer_kernels(runner, check)
    if experts and experts_of(loaded.model):
        _add_checked(runner, check, {"the experts kernel": partial(use_experts, experts)})
    # A CPU's products take fp32, and an offloaded model is never upcast.
    lacks_fp32 = loaded.is_split and loaded.dtype != torch.float32
    # Last, since fusions need the weights as they were.
    if matmul and not (platform.repacks_weights and (lacks_fp32 or loaded.has_accelerate_hooks)):
        if platform.repacks_weights and products != "fp32":
            check.allow_rounding_to(torch.float16)  # int16 products round a little less
        _add_checked(runner, check, {"the matmul kernel": partial(use_matmul, matmul)})
        if loaded.kernels.matmul is not matmul:
            widen_matrices(loaded)  # or torch would convert them in every step
    if fp8 and loaded.kernels.matmul is matmul and not loaded.precision.weight_only:
        _add_checked(runner, check, {"FP8 arithmetic": partial(_use_fp8, fp8)})
    if runner.cache is None:
        return
    if _cache_dtype(loaded) != loaded.dtype:
        _narrow_cache(runner, runner.cache, check)
    is_reported = loaded.kernels.attention is reference.kernel_for and "attention" in kernels
    if reference.attend in runner.cache.attention_functions and not is_reported:
        loaded.fall_back("serving on the reference attention: no kernel covers it here")
    if isinstance(runner, SparseRunner):
        check_sparse_kernels(runner)
    if platform.compiles_variants:
        compile_attention(runner, runner.cache)
    if not check.rehearses:  # so that no graph records what a module does only at its first call
        take_one_step(runner)


def _use(check: SelfCheck, name: str, kernel: Any, loaded: LoadedModel, edits: Edits) -> None:
    if name in SAMPLER_KERNELS:
        require_like_reference(loaded, name, kernel, check.vocab_size)
    edits.set(loaded.kernels, name, kernel)


def use_matmul(kernel: Any, loaded: LoadedModel, edits: Edits) -> None:
    edits.set(loaded.kernels, "matmul", kernel)
    give_back_memory()  # the load's peak comes next, while the token table is held twice
    repack(loaded, edits)


def use_experts(kernel: Any, loaded: LoadedModel, edits: Edits) -> None:
    edits.set(loaded.kernels, "experts", kernel)
    for experts in experts_of(loaded.model):
        edits.callback(experts.unstack)
        experts.stack(kernel)


def _use_fp8(kernel: Any, loaded: LoadedModel, edits: Edits) -> None:
    """That rounding is the format's own, so the kernel compares each product that makes it."""
    edits.callback(kernel, loaded.model, False)
    if kernel(loaded.model, True):
        edits.set(loaded.kernels, "fp8", kernel)


def _add_checked(runner: Runner, check: SelfCheck, paths: Mapping[str, FastPath]) -> None:
    add_if_right(runner.loaded, partial(check.require, in_steps(runner)), paths)


def add_if_right(
    loaded: LoadedModel, require_right: Callable[[], None], paths: Mapping[str, FastPath]
) -> None:
    """Try them together, which usually passes. Otherwise try them one after another."""
    try:
        with Edits() as edits:
            for path in paths.values():
                path(loaded, edits)
            _hook_stages(loaded)
            require_right()
            edits.keep()
            return
    except Exception as error:
        _hook_stages(loaded)
        loaded.findings.discard()
        if len(paths) == 1:
            (name,) = paths
            loaded.fall_back(f"serving without {name}: {first_line(error)}")
            return
    for name, path in paths.items():
        add_if_right(loaded, require_right, {name: path})


def _hook_stages(loaded: LoadedModel) -> None:
    """A fast path may have replaced a module at which tensors change devices, or put it back."""
    if loaded.stages:
        loaded.stages.attach()


def _cache_dtype(loaded: LoadedModel) -> torch.dtype:
    return cache_dtype_of(loaded.precision, loaded.half_dtype)


def cache_dtype_of(precision: Precision, half: torch.dtype | None) -> torch.dtype:
    """Beside weights that the load has rounded, the checkpoint's own 16 bits lose little more."""
    return half if half and precision.traits.linears else precision.dtype


def _narrow_cache(runner: Runner, cache: PagedCache, check: SelfCheck) -> None:
    """Keep the keys and values in 16 bits, where the activations are fp32.

    That rounding is the precision's own, and the expected logits lack it. So from here the kernel
    is compared with the reference attention over the same cache.
    """
    kernels = runner.loaded.kernels
    cache.narrow(_cache_dtype(runner.loaded))
    check.allow_rounding_to(_cache_dtype(runner.loaded))
    kernel = kernels.attention
    kernels.attention = reference.kernel_for
    check.expect(in_steps(runner))
    _add_checked(runner, check, {"the attention kernel": partial(_use, check, "attention", kernel)})


def compile_attention(runner: Runner, cache: PagedCache) -> None:
    """Run each variant of the CUDA attention kernel now. Compiling one would stall traffic."""
    if cache.attention_functions == {reference.attend}:
        return
    from ...kernels.cuda.attention import variant_steps

    loaded = runner.loaded
    try:
        for sequences, tokens in {step for layer in cache.layers for step in variant_steps(layer)}:
            count = min(tokens, loaded.context)
            chunk = Chunk([0] * count, 0, 0, array("q", [0] * blocks_for(count)))
            runner.forward(ForwardInput.of([chunk] * sequences))
    except Exception as error:
        loaded.kernels.attention = reference.kernel_for
        loaded.fall_back(f"serving without the attention kernel: {first_line(error)}")
