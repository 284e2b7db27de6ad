"""What a CUDA graph is to a GPU: records a forward's work, to repeat it without the Python."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .library import recording

aten = torch.ops.aten
_UNFILLED = (aten.empty, aten.empty_like, aten.new_empty)  # a kernel writes these
_WITH_OUT: dict[Any, Callable[..., Tensor]] = {
    aten.add.Tensor: torch.add,
    aten.mul.Tensor: torch.mul,
}


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class _Recorder(TorchDispatchMode):
    """Keeps every tensor alive, so that each has a fixed address and views need no replay."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[tuple[Callable[[], Any], Any]] = []
        self.kept: list[Any] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = partial(op, *args, **(kwargs or {}))
        result = run()
        self.kept.append(result)
        outputs = _tensors(result)
        sources = {each.untyped_storage().data_ptr() for each in _tensors((args, kwargs))}
        fresh = [i for i, x in enumerate(outputs) if x.untyped_storage().data_ptr() not in sources]

        def refill() -> None:
            again = run()
            again = [again] if isinstance(again, Tensor) else _tensors(again)
            for i in fresh:
                outputs[i].copy_(again[i])

        if op._schema.is_mutable:
            self.calls.append((run, None))
        elif op in _WITH_OUT:
            self.calls.append((partial(_WITH_OUT[op], *args, **run.keywords, out=result), None))
        elif fresh and op.overloadpacket not in _UNFILLED:
            self.calls.append((refill, None))
        return result


def record(forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """`forward` must read its inputs from fixed tensors, and take no decision on their values."""
    recorder = _Recorder()
    token = recording.set(recorder.calls)
    try:
        with recorder:
            result = forward()
    finally:
        recording.reset(token)

    def replay() -> Tensor:
        for call, _ in recorder.calls:
            status = call()
            if type(status) is int and status:
                raise MemoryError("a CPU kernel could not get its scratch memory")
        return result

    return replay
