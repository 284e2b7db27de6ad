"""Decides how many threads to run on cores that others may be using too.

Every parallel operation ends at a barrier, where the threads spin until the last one arrives. One
thread without a core therefore costs a whole time slice, hundreds of times in a step. A team is
fast only while each of its threads has a core to itself.
"""

import math

from .usage import Window

WINDOW_SECONDS = 0.1  # Linux counts idle time in hundredths of a second

_TOLERATED = 0.4  # of a core. A neighbour that takes less costs less than giving up a thread
_NOTICEABLE_WAIT = 0.25  # of a window. A thread that shares its core waits for half of it
_SHORTEST_CALM, _LONGEST_CALM = 0.2, 3.2  # seconds
# A claim that fails stalls a window. These many windows lie between claims.
_CLAIM_HALF_EVERY, _CLAIM_ALL_EVERY = 30, 300


class Share:
    """A thread count between 1 and `limit` that follows the free cores."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.threads = limit
        self._calm = 0.0  # how long there has been room for more threads
        self._calm_needed = _SHORTEST_CALM
        self._since_growth = math.inf
        self._steady_windows = 0
        self._stall_windows = 1.0  # how long the last stall took to end, in shortest windows

    def update(self, window: Window) -> None:
        fitting = max(1, min(self.limit, math.floor(window.free_cores + _TOLERATED)))
        self._calm = self._calm + window.seconds if fitting > self.threads else 0
        self._since_growth += window.seconds
        self._steady_windows += 1
        # A neighbour that made us wait little has a low priority, or ran while we had no work.
        if fitting < self.threads and window.waited > _NOTICEABLE_WAIT * window.seconds:
            self._shrink(fitting, window)
        elif self._calm >= self._calm_needed:
            self._set(fitting)
            self._since_growth = 0
        else:
            self._claim_if_due()

    def _shrink(self, threads: int, window: Window) -> None:
        self._set(threads)
        self._stall_windows = window.seconds / WINDOW_SECONDS
        # Each return of a neighbour stalls a window, so wait longer for one that is often back.
        if self._since_growth < _LONGEST_CALM:
            self._calm_needed = min(2 * self._calm_needed, _LONGEST_CALM)
        else:
            self._calm_needed = _SHORTEST_CALM

    def _claim_if_due(self) -> None:
        """Try more threads although no core is idle. If they must wait, the next window undoes it.

        Otherwise a second model, or a job of low priority, would keep every core that we once left.
        """
        half = self.limit // 2
        if self.threads < half:
            threads, every = half, _CLAIM_HALF_EVERY
        else:
            threads, every = self.limit, _CLAIM_ALL_EVERY
        if self._steady_windows >= every * self._stall_windows:
            self._set(threads)

    def _set(self, threads: int) -> None:
        self.threads = threads
        self._calm = 0
        self._steady_windows = 0
