"""Records a packed runner's graphs, and checks each against the step that it replaces."""

import logging
import time
from array import array
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from ...api.errors import first_line
from ...api.settings import format_size
from ...kernels.blocks import BLOCK_SIZE, blocks_for
from ...kernels.paged import Layout, PackedBatch
from ...kernels.reference.attention import attend as reference_attention
from ...kernels.reference.grouped import GroupedMatrix
from ...layers.expert_stacks import recordable_experts
from ...layers.experts import has_split_experts
from ...loading.self_check import relative_error
from ..runners.graphs import DecodeGraphs, Graphs, MixedGraphs
from ..runners.layout import lay_out
from ..runners.packed import PackedRunner
from ..step import Chunk, ForwardInput
from ..transfer import upload

log = logging.getLogger("triton_lm")

_OFF = "graphs are off"
# On a CPU, the arithmetic of larger steps dwarfs the Python.
DECODE_BUCKETS = {
    "cpu": (1, 2, 4, 6, 9, 12, 16, 20, 24, 32),
    "cuda": (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256),
}
MIXED_BUCKETS = {
    "cpu": (),
    "cuda": (32, *range(64, 384, 64), *range(384, 1024, 128), *range(1024, 2049, 256)),
}


class GraphCheck(NamedTuple):
    """What is kept of the self-check, for as long as graphs may have to be recorded again."""

    vocab_size: int
    tolerance: float


def record_graphs(runner: PackedRunner, check: GraphCheck, budget: int, max_sequences: int) -> None:
    loaded = runner.loaded
    # After a resize, those that were lost before get another try.
    loaded.fallbacks[:] = [lost for lost in loaded.fallbacks if _OFF not in lost]
    if obstacle := _obstacle(runner):
        log.info("graphs are off: %s", obstacle)
        return
    decode, mixed = (
        [size for size in buckets[loaded.device.type] if size <= budget]
        for buckets in (DECODE_BUCKETS, MIXED_BUCKETS)
    )
    scratch = runner.cache.scratch_block
    _add_checked(runner, check, "decode", DecodeGraphs(decode, scratch))
    if runner.graphs and mixed:
        _add_checked(runner, check, "mixed", MixedGraphs(mixed, scratch, max_sequences))


def _obstacle(runner: PackedRunner) -> str:
    """Why this model is not meant to have graphs, if it is not."""
    loaded = runner.loaded
    if loaded.is_split:
        return "the weights are offloaded or on several devices"
    if not runner.can_record:
        return "the model has recurrent layers"
    if reference_attention in runner.attention_functions:
        return "no attention kernel covers this model here"
    if loaded.device.type == "cuda":
        return "quantized experts are chosen on the host" if has_split_experts(loaded.model) else ""
    if any(isinstance(module, GroupedMatrix) for module in loaded.model.modules()):
        return "converting the weights takes far longer than the Python would"
    return ""


def _add_checked(runner: PackedRunner, check: GraphCheck, name: str, graphs: Graphs) -> None:
    loaded, wanted = runner.loaded, graphs.buckets
    on_gpu, start = loaded.device.type == "cuda", time.monotonic()
    held = _held_memory() if on_gpu else 0
    try:
        with recordable_experts(loaded.model, wanted) if on_gpu else nullcontext(wanted) as buckets:
            if buckets:
                graphs.buckets = buckets
                graphs.record(runner.call_model, loaded.device, blocks_for(loaded.context))
                _check_graphs(runner, graphs, check)
                runner.graphs[name] = graphs
    except Exception as error:
        loaded.fall_back(f"{name} {_OFF}: {first_line(error)}")
    if on_gpu and name in runner.graphs:
        cost = time.monotonic() - start, format_size(max(0, _held_memory() - held))
        log.info("%d %s graphs took %.1f s and %s", len(graphs.buckets), name, *cost)


def _held_memory() -> int:
    """On the current GPU, by tensors and by the graphs' pools."""
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def _check_graphs(runner: PackedRunner, graphs: Graphs, check: GraphCheck) -> None:
    """Each graph computes the start of one sequence, and so does a step without a graph."""
    loaded, layers = runner.loaded, runner.cache.layers
    longest = min(graphs.buckets[-1], loaded.context, runner.cache.num_blocks * BLOCK_SIZE)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(min(check.vocab_size, 2000), (longest,), generator=generator).tolist()
    table = array("q", range(blocks_for(longest)))

    def layout_of(count: int, rows: int) -> Layout:
        chunk = Chunk(tokens[:count], 0, rows, table, lora=loaded.checked_lora)
        return lay_out(ForwardInput.of([chunk]))

    def without_graph(layout: Layout) -> Tensor:
        return runner.call_model(PackedBatch(layout, upload(layout.flatten(), loaded.device)))

    most_rows = min(longest, graphs.most_sequences(graphs.buckets[-1]))
    # One step gives the expected logits for all the small buckets.
    first_logits = without_graph(layout_of(most_rows, most_rows))
    for bucket in graphs.buckets:
        count = min(bucket, longest)
        layout = layout_of(count, min(count, most_rows))
        expected = first_logits[:count] if count <= most_rows else without_graph(layout)
        for layer in layers:  # so that a graph which writes no keys cannot pass
            layer.keys[: len(table)], layer.values[: len(table)] = 0, 0
        got = graphs.replay(bucket, upload(graphs.pad(layout, bucket).flatten(), loaded.device))
        if (error := relative_error(got[: len(expected)], expected)) > check.tolerance:
            raise RuntimeError(f"the graph for {bucket} tokens is off by {error:.2g}")
