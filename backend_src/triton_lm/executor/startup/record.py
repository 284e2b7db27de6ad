"""Records a runner's graphs, and checks each against the step that it replaces."""

import time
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
from ...kernels.reference.stack import no_fp8
from ...layers.expert_stacks import recordable_experts
from ...layers.experts import experts_of
from ...loading.loaded import LoadedModel
from ...loading.self_check import relative_error
from ...logs import log
from ..runners.graphs import Graphs, MixedGraphs
from ..runners.layout import lay_out
from ..runners.paged_cache import PagedCache
from ..runners.runner import Runner
from ..step import ForwardInput
from ..transfer import upload

_OFF = "graphs are off"


class GraphRecorder(NamedTuple):
    """It lives as long as the model, since a cache of a new size needs new graphs."""

    runner: Runner
    cache: PagedCache
    token_budget: int
    max_sequences: int
    vocab_size: int  # these two are the self-check's
    tolerance: float

    def record(self) -> None:
        loaded = self.runner.loaded
        # After a resize, those that were lost before get another try.
        loaded.fallbacks[:] = [lost for lost in loaded.fallbacks if _OFF not in lost]
        if obstacle := self._obstacle():
            log.info("%s: %s", _OFF, obstacle)
            return
        decode = [size for size in loaded.platform.decode_buckets if size <= self.token_budget]
        mixed = [size for size in loaded.platform.mixed_buckets if size <= self.token_budget]
        if loaded.is_offloaded:  # recording each bucket fetches the weights several times
            cheap = [size for size in decode if size <= loaded.platform.cheap_tokens]
            decode = sorted({*cheap[:1], *cheap[-1:]})
            mixed = []
        self._add("decode", Graphs(decode, self.cache))
        if self.runner.graphs and mixed:
            self._add("mixed", MixedGraphs(mixed, self.cache, self.max_sequences))

    def _obstacle(self) -> str:
        """Why this model is not meant to have graphs, if it is not."""
        loaded = self.runner.loaded
        if loaded.has_accelerate_hooks:
            return "the model is split, and has no stages"
        if self.runner.graph_obstacle:
            return self.runner.graph_obstacle
        if reference_attention in self.cache.attention_functions:
            return "no attention kernel covers this model here"
        if loaded.platform.is_asynchronous:
            on_device = all(experts.is_stacked for experts in experts_of(loaded.model))
            return "" if on_device else "no kernel covers these quantized experts"
        if any(isinstance(module, GroupedMatrix) for module in loaded.model.modules()):
            return "converting the weights takes far longer than the Python would"
        return ""

    def _add(self, name: str, graphs: Graphs) -> None:
        loaded = self.runner.loaded
        start = time.monotonic()
        held = _held_memory(loaded) if loaded.platform.has_own_memory else 0
        experts = recordable_experts(loaded.model, graphs.buckets)
        has_stacks = loaded.is_offloaded or not loaded.platform.splits_experts
        try:
            with experts if has_stacks else nullcontext(graphs.buckets) as fit:
                if fit:
                    graphs.buckets = fit
                    graphs.record(self.runner.call_model, loaded)
                    # A CUDA graph also depends on the state of the driver's memory.
                    if not loaded.findings.are_kept or loaded.device.type != "cpu":
                        self._check(graphs)
                    self.runner.graphs[name] = graphs
        except Exception as error:
            loaded.fall_back(f"{name} {_OFF}: {first_line(error)}")
        if loaded.platform.has_own_memory and name in self.runner.graphs:
            cost = time.monotonic() - start, format_size(max(0, _held_memory(loaded) - held))
            log.info("%d %s graphs took %.1f s and %s", len(graphs.buckets), name, *cost)

    def _check(self, graphs: Graphs) -> None:
        """Each graph computes the start of one sequence, and so does a step without a graph."""
        loaded = self.runner.loaded
        num_groups = self.cache.config.num_groups
        room = self.cache.config.num_blocks // num_groups * BLOCK_SIZE
        longest = min(graphs.buckets[-1], loaded.context, room)
        generator = torch.Generator().manual_seed(0)
        tokens = torch.randint(min(self.vocab_size, 2000), (longest,), generator=generator).tolist()

        def layout_of(count: int, rows: int, lora: int = loaded.checked_lora) -> Layout:
            chunk = self.cache.first_chunk(tokens[:count], rows, lora)
            return lay_out(ForwardInput.of([chunk]), num_groups)

        def without_graph(layout: Layout) -> Tensor:
            batch = PackedBatch(layout, upload(layout.flatten(), loaded.device))
            return self.runner.call_model(batch)

        most_rows = min(longest, graphs.most_sequences(graphs.buckets[-1]))
        # One step gives the expected logits for all the small buckets.
        first_logits = without_graph(layout_of(most_rows, most_rows))
        for bucket in graphs.buckets:
            count = min(bucket, longest)
            rows = min(count, most_rows)
            layout = layout_of(count, rows)
            if loaded.kernels.fp8 is no_fp8:
                expected = first_logits[:count] if count <= most_rows else without_graph(layout)
            elif bucket <= loaded.platform.cheap_tokens:  # unlike that one step, it is not in FP8
                expected = without_graph(layout)
            else:  # rounding to FP8 amplifies any difference, so both must take the same kernels
                expected = without_graph(graphs.pad(layout, bucket))[:rows]
            for layer in self.cache.layers:  # so that a graph which writes no keys cannot pass
                layer.memory[: blocks_for(longest) * num_groups] = 0
            got = graphs.replay(bucket, upload(graphs.pad(layout, bucket).flatten(), loaded.device))
            error = relative_error(got[: len(expected)], expected)
            if loaded.lora_slots:  # its second graph must equal the first, on a step with no LoRA
                flat = upload(
                    graphs.pad(layout_of(count, rows, 0), bucket).flatten(), loaded.device
                )
                expected = graphs.replay(bucket, flat)[:rows].clone()
                error = max(
                    error, relative_error(graphs.replay_base(bucket, flat)[:rows], expected)
                )
            if error > self.tolerance:
                raise RuntimeError(f"the graph for {bucket} tokens is off by {error:.2g}")


def _held_memory(loaded: LoadedModel) -> int:
    """On all its GPUs, by tensors and by the graphs' pools."""
    torch.cuda.empty_cache()
    return sum(map(torch.cuda.memory_reserved, loaded.devices))
