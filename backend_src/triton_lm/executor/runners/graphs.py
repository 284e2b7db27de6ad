"""Decode steps recorded once for each batch size and replayed: CUDA graphs, or tapes on the CPU."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ...kernels.cpu import tape
from ...kernels.paged import Layout, PackedBatch
from ..step import ints
from .layout import pad

Forward = Callable[[], Tensor]

CUDA_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
CPU_BUCKETS = (1, 2, 4, 6, 9, 12, 16, 20, 24, 32)  # above these the arithmetic dwarfs the Python


def host_reads(forward: Forward) -> set[str]:
    """The operations in `forward` that bring a value to the host. A replay would skip them."""
    found: set[str] = set()

    class Methods(TorchFunctionMode):
        def __torch_function__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if op in (Tensor.tolist, Tensor.numpy, Tensor.cpu):
                found.add(op.__name__)
            return op(*args, **(kwargs or {}))

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags}
            if op is torch.ops.aten.index.Tensor:  # only a mask gives it a shape from the data
                reads = (
                    reads
                    if any(i is not None and i.dtype == torch.bool for i in args[1])
                    else set()
                )
            if reads or op.overloadpacket in (torch.ops.aten.item, torch.ops.aten.is_nonzero):
                found.add(str(op))
            return op(*args, **(kwargs or {}))

    with Methods(), Operators():  # type: ignore[no-untyped-call]
        forward()
    return found


def _recorder(device: torch.device) -> Callable[[Forward], Forward]:
    """Return a function that records a forward. All its recordings share one pool of memory."""
    if device.type == "cpu":
        return partial(tape.record, workspace=tape.Workspace())
    pool = torch.cuda.graph_pool_handle()

    def record(forward: Forward) -> Forward:
        graph = torch.cuda.CUDAGraph()
        with (
            torch.cuda.device(device),
            # A capture that fails leaves its own stream current, unless this puts ours back.
            torch.cuda.stream(torch.cuda.current_stream(device)),
            torch.cuda.graph(graph, pool, capture_error_mode="thread_local"),
        ):
            result = forward()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    return record


class Graphs:
    def __init__(
        self,
        call_model: Callable[[PackedBatch], Tensor],
        device: torch.device,
        buckets: list[int],
        scratch_block: int,
        blocks_per_sequence: int,
    ) -> None:
        self.buckets = buckets
        nothing = Layout(*(ints(()) for _ in fields(Layout)))
        layouts = {bucket: pad(nothing, bucket, scratch_block) for bucket in reversed(buckets)}
        # One input buffer serves every bucket. It has room for a whole block table in each row.
        size = len(layouts[buckets[-1]].flatten()) + buckets[-1] * blocks_per_sequence
        self._input = torch.zeros(size, dtype=torch.int64, device=device)
        self._replays: dict[int, Forward] = {}
        record = _recorder(device)
        for bucket, layout in layouts.items():  # largest first, so that the rest fit in its memory
            flat = torch.from_numpy(layout.flatten())
            self._input[: len(flat)] = flat

            def forward(layout: Layout = layout) -> Tensor:
                return call_model(PackedBatch(layout, self._input))

            if device.type == "cuda":
                forward()  # compiles kernels, which cannot happen during a recording
            if not self._replays and (reads := host_reads(forward)):
                raise RuntimeError(
                    f"the model reads values on the host ({', '.join(sorted(reads))})"
                )
            self._replays[bucket] = record(forward)

    def bucket_for(self, layout: Layout) -> int:
        """The size to pad the batch to, or 0 for no graph. A graph gives every token's logits."""
        index = bisect_left(self.buckets, len(layout.token_ids))
        if index == len(self.buckets) or len(layout.logit_rows) < len(layout.token_ids):
            return 0
        return self.buckets[index]

    def replay(self, bucket: int, flat: Tensor) -> Tensor:
        """The logits [bucket, vocab], valid until the next replay."""
        self._input[: len(flat)] = flat
        return self._replays[bucket]()
