"""Records a packed runner's decode graphs, and checks each against the step that it replaces."""

import logging
from array import array
from contextlib import nullcontext

import torch

from ...api.errors import first_line
from ...kernels.blocks import BLOCK_SIZE, blocks_for
from ...kernels.reference.attention import attend as reference_attention
from ...model.experts import recordable_experts
from ...model.self_check import SelfCheck, relative_error
from ..runners.graphs import CPU_BUCKETS, CUDA_BUCKETS, Graphs
from ..runners.layout import lay_out, pad
from ..runners.packed import PackedRunner
from ..step import Chunk, ForwardInput
from ..transfer import upload

log = logging.getLogger("triton_lm")


def record_graphs(runner: PackedRunner, check: SelfCheck, budget: int) -> None:
    loaded = runner.loaded
    if loaded.is_split:
        log.info("decode graphs are off: the weights are offloaded or on several devices")
        return
    if reference_attention in runner.attention_functions:
        log.info("decode graphs are off: no attention kernel covers this model here")
        return
    on_gpu = loaded.device.type == "cuda"
    wanted = [size for size in (CUDA_BUCKETS if on_gpu else CPU_BUCKETS) if size <= budget]
    scratch, longest = runner.cache.scratch_block, blocks_for(loaded.context)
    try:
        with recordable_experts(loaded.model, wanted) if on_gpu else nullcontext(wanted) as buckets:
            graphs = Graphs(runner.call_model, loaded.device, buckets, scratch, longest)
            _check_graphs(runner, graphs, check)
    except Exception as error:
        loaded.fall_back(f"decode graphs are off: {first_line(error)}")
    else:
        runner.graphs = graphs


def _check_graphs(runner: PackedRunner, graphs: Graphs, check: SelfCheck) -> None:
    """Each graph computes the start of one sequence, and one eager step computes all of it."""
    loaded, cache = runner.loaded, runner.cache
    count = min(graphs.buckets[-1], loaded.context, cache.num_blocks * BLOCK_SIZE)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(min(check.vocab_size, 2000), (count,), generator=generator).tolist()
    table = array("q", range(blocks_for(count)))

    def inputs_for(tokens: list[int]) -> ForwardInput:
        return ForwardInput.of([Chunk(tokens, 0, len(tokens), table)])

    expected = runner.forward(inputs_for(tokens))
    for bucket in graphs.buckets:
        for layer in cache.layers:  # so that a graph which writes no keys cannot pass
            layer.keys[: len(table)], layer.values[: len(table)] = 0, 0
        padded = pad(lay_out(inputs_for(tokens[:bucket])), bucket, cache.scratch_block)
        got = graphs.replay(bucket, upload(padded.flatten(), loaded.device))[:count]
        if (error := relative_error(got, expected[:bucket])) > check.tolerance:
            raise RuntimeError(f"the graph for {bucket} rows is off by {error:.2g}")
