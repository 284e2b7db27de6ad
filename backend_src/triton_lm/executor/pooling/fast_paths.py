"""The fusions, kernels and graphs of a model that pools. One that changes a result is dropped."""

from functools import partial
from typing import Any

import torch

from ...api.errors import first_line
from ...fusions import FUSIONS
from ...fusions.encoders import ENCODER_FUSIONS
from ...kernels.cpu.full_attention import kernel_for_texts
from ...kernels.reference import attention as reference
from ...layers.edits import Edits
from ...layers.experts import experts_of, is_mixture
from ...loading.loaded import LoadedModel
from ...loading.self_check import Unsupported
from ...loading.upcast import widen_matrices
from ..startup.fast_paths import add_if_right, use_experts, use_matmul
from .check import PoolingCheck, distance
from .graphs import Graphs
from .runners import OneByOne, Packed
from .texts import Texts

_KERNELS = ("attention", "gelu", "norm", "rotary", "silu_gate")  # of the table, beside the products
# In BERT, DistilBERT and their kin, only this norm's output goes on to the rest of its layer.
_NORMS_AFTER_ATTENTION = ("attention.output.LayerNorm", "sa_layer_norm")


def add_fast_paths(
    loaded: LoadedModel,
    runner: Packed | OneByOne,
    check: PoolingCheck,
    budget: int,
    max_sequences: int,
) -> None:
    add = partial(add_if_right, loaded, partial(check.require, runner))
    products = loaded.precision.traits.cpu_products
    kernels = loaded.platform.kernels(loaded.device, loaded.dtype, products)
    if "attention" in kernels and loaded.device.type == "cpu":
        kernels["attention"] = partial(kernel_for_texts, kernels["attention"], products == "bf16")
    entries = {f"the {x} kernel": partial(_use, x, kernels[x]) for x in _KERNELS if x in kernels}
    add({**FUSIONS, **ENCODER_FUSIONS, **entries})
    if "experts" in kernels and experts_of(loaded.model):
        add({"the experts kernel": partial(use_experts, kernels["experts"])})
    if matmul := kernels.get("matmul"):  # after the fusions, which need the weights as they were
        if loaded.platform.repacks_weights and products != "fp32":
            check.allow_rounding_to(torch.float16)  # int16 products round a little less
        add({"the matmul kernel": partial(use_matmul, matmul)})
        if loaded.kernels.matmul is not matmul:
            widen_matrices(loaded)
    if not isinstance(runner, Packed):
        return
    modules = loaded.model.named_modules()
    norms = [module for name, module in modules if name.endswith(_NORMS_AFTER_ATTENTION)]
    if norms and runner.pooler.rows:
        add({"the shortcut through the last layer": partial(_drop_rows, runner, norms[-1])})
    if reference.attend in map(loaded.kernels.attention, runner.attention.layers):
        if loaded.kernels.attention is not reference.kernel_for:  # which has been reported
            loaded.fall_back("serving on the reference attention: no kernel covers it here")
        return
    if loaded.platform.compiles_variants:
        compile_attention(loaded, runner)
    buckets = [size for size in loaded.platform.pooling_buckets if size <= budget]
    if buckets and not is_mixture(loaded.model):  # not every form of experts can be recorded
        _record_graphs(loaded, runner, check, buckets, max_sequences)


def _use(name: str, kernel: Any, loaded: LoadedModel, edits: Edits) -> None:
    edits.set(loaded.kernels, name, kernel)


def _drop_rows(runner: Packed, norm: torch.nn.Module, loaded: LoadedModel, edits: Edits) -> None:
    edits.set(runner, "drops_rows_after", norm)


def compile_attention(loaded: LoadedModel, runner: Packed) -> None:
    """Run each variant of the CUDA attention kernel now. Compiling one would stall traffic."""
    from ...kernels.cuda.attention import variant_steps

    steps = {step for layer in runner.attention.layers for step in variant_steps(layer)}
    for num_texts, length in steps:
        if num_texts < runner.attention.num_blocks:  # traffic has no more
            runner.run(Texts.of([[0] * min(length, loaded.context)] * num_texts))


def _record_graphs(
    loaded: LoadedModel, runner: Packed, check: PoolingCheck, buckets: list[int], max_sequences: int
) -> None:
    """Each is compared with the same step without a graph."""
    steps = [check.texts_of(size - 1) for size in buckets]
    expected = [runner.run(texts).hidden for texts in steps]
    try:
        num_blocks = runner.attention.num_blocks
        most_texts = max(max_sequences, len(steps[-1].lengths))
        runner.graphs = Graphs(loaded, runner.forward, buckets, most_texts, num_blocks)
        for size, texts, hidden in zip(buckets, steps, expected, strict=True):
            if (error := distance(runner.run(texts).hidden, hidden)) > check.tolerance:
                raise Unsupported(f"the graph for {size} tokens is off by {error:.2g}")
    except Exception as error:
        runner.graphs = None
        loaded.fall_back(f"graphs are off: {first_line(error)}")
