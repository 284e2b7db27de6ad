"""Keeps the calling thread's OpenMP team, which torch and our kernels share, to its `Share`."""

import math
import threading
import time
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .share import WINDOW_SECONDS, Share
from .usage import Reading, read_usage

_READING_COST = 0.005  # the most of our time that goes to reading counters, one file a thread


class _Team(threading.local):
    """OpenMP gives each thread a team of its own. A model and its draft model share one."""

    size = 0  # as we last set it
    next_reading = math.inf
    share: Share
    reading: Reading

    def start(self, limit: int) -> None:
        self.size = limit
        self.share = Share(limit)
        self.next_reading = math.inf
        if limit > 1:
            self._read()

    def update(self) -> None:
        earlier = self.reading
        self._read()
        self.share.update(self.reading.since(earlier))

    def resize(self, size: int) -> None:
        if size != self.size:
            torch.set_num_threads(size)
            self.size = size

    def is_as_we_left_it(self) -> bool:
        return torch.get_num_threads() == self.size

    def _read(self) -> None:
        start = time.thread_time()
        self.reading = read_usage()
        cost = time.thread_time() - start
        self.next_reading = self.reading.clock + max(WINDOW_SECONDS, cost / _READING_COST)


_team = _Team()


def adjust_threads() -> None:
    """Call it before each step. A count that other code has set becomes the upper limit."""
    if not _team.is_as_we_left_it():
        _team.start(torch.get_num_threads())
    adjust_threads_if_due()
    _team.resize(_team.share.threads)


def adjust_threads_if_due() -> None:
    """Cheap enough to call between operations. It acts only after `adjust_threads` has."""
    if time.monotonic() >= _team.next_reading and _team.is_as_we_left_it():
        _team.update()
        _team.resize(_team.share.threads)


def adjust_threads_between_layers(model: nn.Module) -> None:
    """Our kernels adjust them inside a step. This does so for a model that runs on torch's own."""
    for layers in model.modules():
        if isinstance(layers, nn.ModuleList):
            for layer in layers:
                layer.register_forward_pre_hook(lambda module, inputs: adjust_threads_if_due())


class AdjustingThreads(TorchFunctionMode):
    """Inside, torch's operations adjust the threads. For a load, which has no steps to do it in."""

    def __enter__(self) -> None:
        adjust_threads()
        super().__enter__()  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        adjust_threads_if_due()
        return func(*args, **(kwargs or {}))

    def __exit__(self, *error: Any) -> None:
        """The next load takes its limit from the count, so put the limit back."""
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        if _team.is_as_we_left_it():
            _team.resize(_team.share.limit)
