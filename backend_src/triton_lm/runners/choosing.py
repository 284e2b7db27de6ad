"""Picks the fastest runner that gives the stock model's logits. Nothing is taken on trust."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import get_args

import torch

from ..attention import cpu
from ..attention.cache import Attend
from ..attention.layer import Layer
from ..attention.reference import attend as reference
from ..cpu import library
from ..errors import SetupError, first_line
from .fallback import Continuation, FallbackRunner
from .loading import Checkpoint, Loaded
from .machine import give_back_memory
from .packed import PackedRunner
from .probe import PAGES, Probe
from .rewrites import rewrite
from .runner import Runner
from .widening import widen


@dataclass
class Choice:
    runner: Runner
    vocab_size: int
    tolerance: float  # how far two right computations of the same logits may differ


def choose_runner(checkpoint: Checkpoint, eager: bool, rewrite_failure: str = "") -> Choice:
    loaded = checkpoint.load()
    runner, probe, activations = _first_runner(loaded, eager)
    if isinstance(runner, PackedRunner) and not eager:
        _use_kernels(runner, probe)
    if rewrite_failure:
        loaded.fall_back(f"serving without fused modules: {rewrite_failure}")
    # With several places, accelerate's hooks hold on to the modules that rewrites would replace.
    elif not eager and not loaded.spread:
        try:
            like = torch.empty(0, dtype=activations, device=loaded.device)
            rewrite(loaded.model, like, loaded.context)
            probe.check(runner)
        except Exception as error:
            rewrite_failure = first_line(error)
        if rewrite_failure:  # the stock weights are gone
            del loaded, runner, probe
            give_back_memory()
            return choose_runner(checkpoint, eager, rewrite_failure)
    if isinstance(runner, PackedRunner) and activations != loaded.precision.dtype:
        _narrow_cache(runner, probe)
    return Choice(runner, probe.vocab_size, probe.tolerance)


def _first_runner(loaded: Loaded, eager: bool) -> tuple[Runner, Probe, torch.dtype]:
    """A runner on plain torch, the probe that it has passed, and the dtype of its activations."""
    dtype, widening_failure = loaded.precision.dtype, ""
    on_cpu = loaded.device.type == "cpu" and not loaded.spread
    if on_cpu and dtype != torch.float32 and not eager and library.load():
        # Only a packed model is widened, since the fallback runner's cache would widen with it.
        try:
            with ExitStack() as undo:
                widen(loaded.model, dtype, undo)
                probe = Probe(loaded)
                runner = _packed(loaded, probe)
                undo.pop_all()
                return runner, probe, torch.float32
        except Exception as error:
            widening_failure = first_line(error)
    probe = Probe(loaded)
    try:
        runner = _packed(loaded, probe)
    except Exception as error:  # a model that we do not fit may fail in any way
        reason = first_line(error)
    else:
        if widening_failure:
            loaded.fall_back(f"computing in 16 bits, which is slow on a CPU: {widening_failure}")
        return runner, probe, dtype
    model_type = loaded.model.config.model_type
    loaded.fall_back(
        f"using the fallback runner, one request at a time, for {model_type}: {reason}"
    )
    return _fallback(loaded, probe), probe, dtype


def _packed(loaded: Loaded, probe: Probe) -> PackedRunner:
    config = loaded.model.config
    stock = config._attn_implementation
    try:
        runner = PackedRunner(loaded, PAGES)
        probe.check(runner)
        runner.check_layers()
    except Exception:
        config._attn_implementation = stock
        raise
    return runner


def _fallback(loaded: Loaded, probe: Probe) -> Runner:
    problem = ""
    for continuation in get_args(Continuation):
        runner = FallbackRunner(loaded, continuation)
        try:
            probe.check(runner)
        except Exception as error:
            problem = first_line(error)
            continue
        if continuation == "none":
            loaded.fall_back("the model's cache does not work, so each step recomputes everything")
        return runner
    raise SetupError(
        f"the model's earlier logits depend on later tokens ({problem}); "
        f"it is not causal, or {loaded.precision.name} is too coarse for it: try --precision fp32"
    )


def _kernel_for(layer: Layer) -> Attend:
    if layer.device.type == "cuda":
        from ..attention import cuda  # needs the triton package, which CUDA builds of torch bring

        return cuda.attend if cuda.covers(layer) else reference
    return cpu.attend if cpu.covers(layer) else reference


def _use_kernels(runner: PackedRunner, probe: Probe) -> None:
    cache = runner.cache
    try:
        cache.attends = [_kernel_for(layer) for layer in cache.layers]
        probe.check(runner)
    except Exception as error:
        drop_kernels(runner, error)
    else:
        if reference in cache.attends:
            runner.loaded.fall_back("serving on the reference attention: no kernel covers it here")


def drop_kernels(runner: PackedRunner, error: Exception) -> None:
    runner.cache.attends = [reference for _ in runner.cache.layers]
    runner.loaded.fall_back(
        f"serving on the reference attention, as the kernel failed: {first_line(error)}"
    )


def _narrow_cache(runner: PackedRunner, probe: Probe) -> None:
    """Keep a widened model's keys and values in 16 bits.

    That rounding is the precision's own, and the probe's logits lack it. So from here the kernel
    is held to the reference attention over the same cache.
    """
    cache, kernels = runner.cache, runner.cache.attends
    cache.narrow(runner.loaded.precision.dtype)
    cache.attends = [reference for _ in kernels]
    probe.expect(runner)
    cache.attends = kernels
    try:
        probe.check(runner)
    except Exception as error:
        drop_kernels(runner, error)
