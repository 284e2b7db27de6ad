"""Picks the fastest runner that gives the stock model's logits. Nothing is taken on trust."""

import logging
from dataclasses import dataclass
from typing import get_args

import torch

from ..attention import cpu
from ..attention.cache import Attend, Unsupported
from ..attention.layer import Layer
from ..attention.reference import attend as reference
from ..errors import SetupError, first_line
from .fallback import Continuation, FallbackRunner
from .loading import Checkpoint, Loaded
from .machine import give_back_memory
from .packed import PackedRunner
from .probe import PAGES, Probe
from .rewrites import rewrite
from .runner import Runner

log = logging.getLogger("triton_lm")


@dataclass
class Choice:
    runner: Runner
    vocab_size: int


def choose_runner(checkpoint: Checkpoint, eager: bool, rewrites: bool = True) -> Choice:
    loaded = checkpoint.load()
    probe = Probe(loaded)
    runner: Runner | None = _packed(loaded, probe)
    if isinstance(runner, PackedRunner) and not eager:
        use_kernels(runner, probe)
    runner = runner or _fallback(loaded, probe)
    # With several places, accelerate's hooks hold on to the modules that rewrites would replace.
    if rewrites and not eager and not loaded.spread:
        try:
            rewrite(
                loaded.model, torch.empty(0, dtype=loaded.precision.dtype, device=loaded.device)
            )
            _require_match(runner, probe)
        except Exception as error:
            log.warning("loading again without fused modules: %s", first_line(error))
            runner = None
    if runner is None:
        del loaded
        give_back_memory()
        return choose_runner(checkpoint, eager, rewrites=False)
    return Choice(runner, probe.vocab_size)


def _require_match(runner: Runner, probe: Probe) -> None:
    if (error := probe.error(runner)) > runner.loaded.precision.noise:
        raise Unsupported(
            f"the logits differ from the stock model's by {error:.2g} of their spread"
        )


def _packed(loaded: Loaded, probe: Probe) -> PackedRunner | None:
    config = loaded.model.config
    stock = config._attn_implementation
    try:
        runner = PackedRunner(loaded, PAGES)
        _require_match(runner, probe)
        runner.check_layers()
    except Exception as error:  # a model that we do not fit may fail in any way
        log.info("using the fallback runner for %s: %s", config.model_type, first_line(error))
        config._attn_implementation = stock
        return None
    return runner


def _fallback(loaded: Loaded, probe: Probe) -> Runner:
    problem = ""
    for continuation in get_args(Continuation):
        runner = FallbackRunner(loaded, continuation)
        try:
            _require_match(runner, probe)
        except Exception as error:
            problem = first_line(error)
            continue
        if continuation == "none":
            log.warning("this model's cache does not work, so every step recomputes its sequence")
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


def use_kernels(runner: PackedRunner, probe: Probe) -> None:
    cache = runner.cache
    try:
        cache.attends = [_kernel_for(layer) for layer in cache.layers]
        _require_match(runner, probe)
    except Exception as error:
        log.warning(
            "serving on the reference attention, as the kernel failed: %s", first_line(error)
        )
        cache.attends = [reference for _ in cache.layers]
