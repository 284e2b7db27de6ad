"""Records the forward of a split model, as one graph for each stage.

A stage is a stretch of work on one device. The model's own forward runs, and its operators show
where a stage ends: at work on another device, at a copy to one, or where offloaded weights are
fetched. A replay launches the graphs in order, with those copies and fetches between them.

No copy between devices is inside a graph, so GPUs need no peer access. torch orders such a copy
after both GPUs' earlier work and before their later work, and the host waits for neither.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import arg_tree_leaves, tree_map_only

from .captures import Action, Capture
from .offload import FETCH
from .recorder import Forward


class StageRecorder:
    """A `Recorder` for several devices. Inputs start on the first."""

    def __init__(
        self, devices: Sequence[torch.device], capture: Callable[[torch.device], Capture]
    ) -> None:
        self._captures = {device: capture(device) for device in devices}
        self._buffers: dict[tuple[int, torch.device], Tensor] = {}  # the inboxes' bytes

    def __call__(self, forward: Forward) -> Forward:
        cutter = _Cutter(self._captures, iter(self._inboxes(forward)))
        try:
            with cutter:
                result = forward()
        finally:
            cutter.end_stage()
        actions = cutter.actions
        result = self._captures[result.device].alias(result)

        def replay() -> Tensor:
            for action in actions:
                action()
            return result

        return replay

    def _inboxes(self, forward: Forward) -> list[Tensor]:
        """Run the forward, and give each tensor that it copies to another device a place there.

        These lie outside the graphs' memory, so they can be filled before a stage starts.
        """
        if len(self._captures) == 1:
            return []
        with _Rehearsal(self._captures) as rehearsal:
            forward()
        inboxes = []
        for number, copy in enumerate(rehearsal.copies):
            key = number, copy.device
            if key not in self._buffers or len(self._buffers[key]) < copy.nbytes:
                self._buffers[key] = copy.new_empty(copy.nbytes, dtype=torch.uint8)
            memory = self._buffers[key][: copy.nbytes].view(copy.dtype)
            inboxes.append(memory.as_strided(copy.shape, copy.stride()).copy_(copy))
        return inboxes


class _Rehearsal(TorchDispatchMode):
    def __init__(self, captures: Mapping[torch.device, Capture]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.copies: list[Tensor] = []
        self._captures = captures

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if _crosses(op, args, kwargs, self._captures):
            self.copies.append(result.clone())  # the model may go on to change it
        return result


class _Cutter(TorchDispatchMode):
    """Keeps a capture open on the device that is at work, and on no other.

    It does not see our kernels. They are recorded since each first allocates its result, or works
    on that of an operator in its own stage.
    """

    def __init__(self, captures: Mapping[torch.device, Capture], inboxes: Iterator[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.actions: list[Action] = []
        self._captures = captures
        self._inboxes = inboxes
        self._device = next(iter(captures))  # the last that worked, or was sent a tensor
        self._open: Capture | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view:
            return op(*args, **kwargs)
        if _crosses(op, args, kwargs, self._captures):
            return self._send(args[0], kwargs["device"])
        devices = _devices_of(args, kwargs) & self._captures.keys()
        if op is FETCH or len(devices) > 1:
            return self._between_stages(op, args, kwargs)
        self._device = next(iter(devices), self._device)
        capture = self._captures[self._device]
        if capture is not self._open:
            self.end_stage()
            capture.begin()
            self._open = capture
        return capture.run(op, args, kwargs)

    def end_stage(self) -> None:
        capture = self._open
        self._open = None
        if capture:
            self.actions.append(capture.end())

    def _send(self, source: Tensor, device: torch.device) -> Tensor:
        """A tensor from an earlier stage does not end this one. It is copied before this starts."""
        inbox = next(self._inboxes, None)
        if inbox is None or (inbox.shape, inbox.device) != (source.shape, device):
            raise RuntimeError("the model copies other tensors between devices in each forward")
        capture = self._captures[source.device]
        if capture is self._open:
            self.end_stage()
        self.actions.append(partial(inbox.copy_, capture.alias(source)))
        self._device = device
        return inbox.detach()

    def _between_stages(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """For an operator that no graph can hold. Each replay calls it on the same memory."""
        if op not in (FETCH, torch.ops.aten.copy_.default):
            raise RuntimeError(f"the model gives {op} tensors on several devices")
        self.end_stage()
        aliases = tree_map_only(Tensor, lambda x: self._captures[x.device].alias(x), args)
        self.actions.append(partial(op, *aliases, **kwargs))
        return op(*args, **kwargs)  # a tape computes while it records


def _crosses(
    op: Any, args: Any, kwargs: dict[str, Any], captures: Mapping[torch.device, Capture]
) -> bool:
    """Whether it copies a tensor from one of these devices to another."""
    if op is not torch.ops.aten._to_copy.default:
        return False
    return len({args[0].device, kwargs.get("device")} & captures.keys()) == 2


def _devices_of(args: Any, kwargs: dict[str, Any]) -> set[torch.device]:
    """Where an operator works."""
    if device := kwargs.get("device"):
        return {device}
    tensors = [value for value in arg_tree_leaves(*args, **kwargs) if isinstance(value, Tensor)]
    return {x.device for x in tensors if x.ndim or not x.is_cpu}  # any device takes a CPU's scalar
