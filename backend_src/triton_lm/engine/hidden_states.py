"""Gathers a sequence's hidden states from its chunks, until an output takes them."""

import numpy as np

from ..executor.step import Floats


class GatheredStates:
    def __init__(self) -> None:
        self.end = 0  # every position before this one has been gathered
        self._parts: list[Floats] = []  # each [tokens, hidden]

    def add(self, start: int, states: Floats) -> None:
        """After a preemption, a chunk repeats positions. Those keep their first states."""
        assert start <= self.end
        new = states[self.end - start :]
        self._parts.append(new.copy())  # a view would keep the whole step's alive
        self.end += len(new)

    def take(self, end: int) -> Floats:
        """Those not yet taken, up to this position. Later ones belong to rejected drafts."""
        states = np.concatenate(self._parts)
        self._parts = []
        num_rejected = self.end - end
        self.end = end
        return states[: len(states) - num_rejected]
