"""Decides how many threads to run on cores that others may be using too.

Every parallel operation ends at a barrier, where the threads spin until the last one arrives. One
thread without a core therefore costs a whole time slice, hundreds of times in a step. A team is
fast only while each of its threads has a core to itself.
"""

import math

from .usage import Window

WINDOW_SECONDS = 0.1  # Linux counts idle time in hundredths of a second

_TOLERATED = 1 / 3  # of a core. A neighbour that takes less costs less than giving up a thread
_NOTICEABLE_WAIT = 0.02  # seconds in a window
_SHORTEST_CALM, _LONGEST_CALM = 0.2, 3.2  # seconds
_CLAIM_COST = 0.02  # the most of our time that goes to claims that fail
_LONGEST_STALL = 2.0  # seconds. A longer window was mostly a pause between requests


class Share:
    """A thread count between 1 and `limit` that follows the free cores."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.threads = limit
        self._calm = 0.0  # how long there has been room for more threads
        self._calm_needed = _SHORTEST_CALM
        self._since_growth = math.inf
        self._windows_to_claim = 0

    def update(self, window: Window) -> None:
        fitting = max(1, min(self.limit, math.floor(window.free_cores + _TOLERATED)))
        self._since_growth += window.seconds
        self._calm = self._calm + window.seconds if fitting > self.threads else 0
        self._windows_to_claim -= 1
        # A neighbour that never makes us wait has a lower priority, and takes only what we leave.
        if fitting < self.threads and window.waited > _NOTICEABLE_WAIT:
            self._shrink(fitting, window)
        elif self._calm >= self._calm_needed:
            self.threads = fitting
            self._calm = 0
            self._since_growth = 0
        elif self._windows_to_claim <= 0 and self.threads < self.limit:
            self._claim()

    def _shrink(self, threads: int, window: Window) -> None:
        self.threads = threads
        # Each return of a neighbour stalls a window, so wait longer for one that is often back.
        if self._since_growth < _LONGEST_CALM:
            self._calm_needed = min(2 * self._calm_needed, _LONGEST_CALM)
        else:
            self._calm_needed = _SHORTEST_CALM
        stall = min(window.seconds, _LONGEST_STALL)
        self._windows_to_claim = round(stall / _CLAIM_COST / WINDOW_SECONDS)

    def _claim(self) -> None:
        """Try more threads although no core is idle. If they must wait, the next window undoes it.

        Otherwise a second model, or a job of low priority, would keep every core that we once left.
        """
        half = self.limit // 2
        self.threads = half if self.threads < half else self.limit
        self._windows_to_claim = round(1 / _CLAIM_COST)
