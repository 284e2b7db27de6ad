"""Records one stretch of a forward on one device, while the forward goes on around it."""

from collections.abc import Callable
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor

Action = Callable[[], object]


class Capture(Protocol):
    """Its recordings share their memory, so they are replayed in the order that they were made."""

    def begin(self) -> None: ...

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call one of torch's operators between `begin` and `end`."""

    def end(self) -> Action:
        """Returns the replay."""

    def alias(self, tensor: Tensor) -> Tensor:
        """The memory where replays keep a tensor. Holding it does not prevent that being reused."""


@cache
def capture_stream(device: torch.device) -> torch.cuda.Stream:
    """torch's default lies on whichever GPU recorded first. cuBLAS keeps memory for each stream."""
    return torch.cuda.Stream(device)


class CudaCapture:
    """A CUDA graph holds one stream's work, and its pool serves only that stream's GPU.

    This leaves the thread's current GPU alone: operators and kernels go by their tensors.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._usual_stream = torch.cuda.current_stream(device)

    def begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self._device):
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # a capture that runs out of memory cannot do this itself
            torch.cuda.set_stream(capture_stream(self._device))
            try:
                self._graph.capture_begin(self._pool, capture_error_mode="thread_local")
            except BaseException:
                torch.cuda.set_stream(self._usual_stream)
                raise

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)

    def end(self) -> Action:
        with torch.cuda.device(self._device):
            try:
                self._graph.capture_end()
            finally:
                torch.cuda.set_stream(self._usual_stream)
        return self._graph.replay

    def alias(self, tensor: Tensor) -> Tensor:
        """The pool keeps the memory for as long as one of its graphs lives."""
        owner = tensor.untyped_storage()
        borrowed = torch._C._construct_storage_from_data_pointer(
            owner.data_ptr(), owner.device, owner.nbytes()
        )
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return tensor.new_empty(0).set_(borrowed, *layout)
