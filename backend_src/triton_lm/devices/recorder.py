"""Records a forward, to repeat it without the Python: a CUDA graph, or a tape on the CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ..kernels.cpu import tape
from .captures import capture_stream

Forward = Callable[[], Tensor]
# Takes the largest forward first. Its recordings share their memory, and a buffer for the results.
Recorder = Callable[[Forward], Forward]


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
            is_indexing = op is torch.ops.aten.index.Tensor
            if is_indexing and all(i is None or i.dtype != torch.bool for i in args[1]):
                reads = set()  # only a mask gives it a shape from the data
            if reads or op.overloadpacket in (torch.ops.aten.item, torch.ops.aten.is_nonzero):
                found.add(str(op))
            return op(*args, **(kwargs or {}))

    with Methods(), Operators():  # type: ignore[no-untyped-call]
        forward()
    return found


def tape_recorder(device: torch.device) -> Recorder:
    return partial(tape.record, workspace=tape.Workspace())


def cuda_graph_recorder(device: torch.device) -> Recorder:
    pool = torch.cuda.graph_pool_handle()
    results: list[Tensor] = []

    def record(forward: Forward) -> Forward:
        graph = torch.cuda.CUDAGraph()
        with (
            torch.cuda.device(device),
            # A capture that fails leaves its own stream current, unless this puts ours back.
            torch.cuda.stream(torch.cuda.current_stream(device)),
            torch.cuda.graph(
                graph, pool, capture_stream(device), capture_error_mode="thread_local"
            ),
        ):
            result = forward()
            if results:
                result = results[0][: len(result)].copy_(result)
        results.append(result)

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    return record
