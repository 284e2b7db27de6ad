"""Keeps the calling thread's OpenMP team, which torch and our kernels share, to its `Share`."""

import threading
import time
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .share import WINDOW_SECONDS, Share
from .usage import read_usage

_READING_COST = 0.005  # the most of our time that goes to reading counters, one file a thread


class _Team(threading.local):
    """OpenMP gives each thread a team of its own. A model and its draft model share one."""

    def __init__(self) -> None:
        self.share = Share(1)
        self.size = 0  # as we last set it
        self.reading = read_usage()
        self.next_reading = self.reading.clock + WINDOW_SECONDS

    def resize(self, size: int) -> None:
        if size != self.size:
            torch.set_num_threads(size)
            self.size = size


_team = _Team()


def adjust_threads() -> None:
    """Call it between operations, and often. A count that other code sets is the upper limit."""
    if torch.get_num_threads() != _team.size:
        _team.size = torch.get_num_threads()
        _team.share = Share(_team.size)
    if _team.share.limit > 1 and time.monotonic() >= _team.next_reading:
        start = time.thread_time()
        reading = read_usage()
        cost = time.thread_time() - start
        _team.share.update(reading.since(_team.reading))
        _team.reading = reading
        _team.next_reading = reading.clock + max(WINDOW_SECONDS, cost / _READING_COST)
    _team.resize(_team.share.threads)


class AdjustingThreads(TorchFunctionMode):
    """Inside, torch's operations adjust the threads. For a load, which has no steps to do it in."""

    def __init__(self) -> None:
        super().__init__()
        self._due = 0.0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if time.monotonic() >= self._due:
            adjust_threads()
            self._due = _team.next_reading
        return func(*args, **(kwargs or {}))

    def __exit__(self, *error: Any) -> None:
        """The next load takes its limit from the count, so put the limit back."""
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        if torch.get_num_threads() == _team.size:
            _team.resize(_team.share.limit)
