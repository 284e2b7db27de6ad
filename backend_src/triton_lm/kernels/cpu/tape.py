"""What a CUDA graph is to a GPU: records a forward's work, to repeat it without the Python."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .arithmetic import as_kernel_call
from .library import play, recording

aten = torch.ops.aten
_UNFILLED = (aten.empty, aten.empty_like, aten.new_empty)  # a kernel writes these
_WITH_OUT: dict[Any, Callable[..., Tensor]] = {
    aten.add.Tensor: torch.add,
    aten.mul.Tensor: torch.mul,
    aten.exp.default: torch.exp,
    aten.sigmoid.default: torch.sigmoid,
    aten.silu.default: aten.silu.out,
    aten.softplus.default: torch.nn.functional.softplus,
}


# Operators nest their tensors in lists and tuples only. torch's pytree, which walks any
# container, would take a third of a recording's time.
def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return type(value)([_map_tensors(change, item) for item in value])
    return change(value) if isinstance(value, Tensor) else value


def _home(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class Workspace:
    """The activations of tapes that never run at once.

    A buffer is lent again once the recorded forward has dropped its tensor, so all layers work in
    the same few buffers, which stay in the CPU's cache.
    """

    def __init__(self) -> None:
        self._buffers: dict[int, Tensor] = {}  # bytes, by address
        self._lent: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def adopt(self, tensor: Tensor) -> Tensor:
        """A copy of a new tensor, in a buffer that stays lent while it or any view of it lives."""
        size = -(-max(1, tensor.untyped_storage().nbytes()) // 64) * 64
        free = (buffer for home, buffer in self._buffers.items() if home not in self._lent)
        fitting = (buffer for buffer in free if buffer.numel() >= size)
        buffer = min(fitting, key=Tensor.numel, default=None)
        if buffer is None:
            buffer = torch.empty(size, dtype=torch.uint8)
            self._buffers[_home(buffer)] = buffer
        lease = self._lent[_home(buffer)] = buffer.numpy().view()
        return _laid_out_as(tensor, torch.from_numpy(lease)).copy_(tensor)

    def alias(self, tensor: Tensor) -> Tensor:
        """The same memory, without keeping its buffer lent."""
        buffer = self._buffers.get(_home(tensor))
        return tensor if buffer is None else _laid_out_as(tensor, buffer)


def _laid_out_as(tensor: Tensor, buffer: Tensor) -> Tensor:
    return buffer.view(tensor.dtype).as_strided(
        tensor.shape, tensor.stride(), tensor.storage_offset()
    )


def _refill(run: Callable[[], Any], targets: dict[int, Tensor]) -> None:
    outputs = _tensors(run())
    for index, target in targets.items():
        target.copy_(outputs[index])


class _Recorder(TorchDispatchMode):
    """Gives every new tensor a fixed address, so that views need no replay."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.actions: list[bytes | Callable[[], object]] = []  # runs of kernel calls, and operators
        self.kept: list[object] = []
        self._workspace = workspace

    def note(self, call: bytes, keep: object = None) -> None:
        self.kept.append(keep)
        if self.actions and isinstance(self.actions[-1], bytes):
            self.actions[-1] += call
        else:
            self.actions.append(call)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        workspace, kwargs = self._workspace, kwargs or {}
        token = recording.set(None)  # a kernel inside an operator is replayed by that operator
        try:
            result = op(*args, **kwargs)
        finally:
            recording.reset(token)
        sources = set(map(_home, _tensors([*args, *kwargs.values()])))
        result = _map_tensors(lambda x: x if _home(x) in sources else workspace.adopt(x), result)
        outputs = enumerate(_tensors(result))
        fresh = {i: workspace.alias(x) for i, x in outputs if _home(x) not in sources}
        if op._schema.is_mutable or (fresh and op.overloadpacket not in _UNFILLED):
            args = _map_tensors(workspace.alias, args)
            kwargs = {name: _map_tensors(workspace.alias, x) for name, x in kwargs.items()}
            if 0 in fresh and (call := as_kernel_call(op, args, kwargs, fresh[0])):
                self.note(*call)
            elif op in _WITH_OUT:
                self.actions.append(partial(_WITH_OUT[op], *args, **kwargs, out=fresh[0]))
            else:
                self.actions.append(partial(_refill, partial(op, *args, **kwargs), fresh))
        return result


def record(forward: Callable[[], Tensor], workspace: Workspace) -> Callable[[], Tensor]:
    """`forward` must read its inputs from fixed tensors, and take no decision on their values.

    A replay's result is valid until the next replay in the same workspace.
    """
    recorder = _Recorder(workspace)
    token = recording.set(recorder.note)
    try:
        with recorder:
            result = forward()
    finally:
        recording.reset(token)
    result = workspace.alias(result)

    def replay() -> Tensor:
        _play(recorder)
        return result

    return replay


def _play(recorder: _Recorder) -> None:
    for action in recorder.actions:
        if isinstance(action, bytes):
            play(action)
        else:
            action()


class TapeCapture:
    """The `Capture` of devices/captures.py: a tape for each stretch of a forward."""

    def __init__(self, device: torch.device) -> None:
        self._workspace = Workspace()

    def begin(self) -> None:
        self._recorder = _Recorder(self._workspace)
        self._token = recording.set(self._recorder.note)

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self._recorder.__torch_dispatch__(op, (), args, kwargs)

    def end(self) -> Callable[[], None]:
        recording.reset(self._token)
        return partial(_play, self._recorder)

    def alias(self, tensor: Tensor) -> Tensor:
        return self._workspace.alias(tensor)
