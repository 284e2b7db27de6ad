"""Runs a long forward a little at a time, so that steps can run in between.

A greenlet is a second stack on the same thread. So the two share one OpenMP team and one CUDA
stream, and neither ever runs while the other does.
"""

import time
from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from greenlet import getcurrent, greenlet
from torch import nn

T = TypeVar("T")


class Sliced(greenlet, Generic[T]):  # type: ignore[misc]  # greenlet has no annotations
    """Dropping it unwinds the work, and so frees its tensors."""

    def __init__(self, work: Callable[[], T], device: torch.device) -> None:
        super().__init__(work)
        self._device = device
        self._deadline = 0.0

    def advance(self, seconds: float) -> T | None:
        """Go on until the first pause after this time. Returns the work's result at its end."""
        self._deadline = time.monotonic() + seconds
        result: T | None = self.switch()
        return result if self.dead else None

    def is_due(self) -> bool:
        if self._device.type == "cuda":  # or the next step would wait behind all that is queued
            torch.cuda.synchronize(self._device)
        return time.monotonic() >= self._deadline


def add_pauses(model: nn.Module) -> None:
    """One before each of its modules."""
    for module in model.modules():
        module.register_forward_pre_hook(lambda module, args: pause())


def pause() -> None:
    """Inside a `Sliced` whose time is up, let the steps run."""
    work = getcurrent()
    if isinstance(work, Sliced) and work.is_due():
        driver = work.parent
        del work  # a greenlet that held itself would never be dropped
        assert driver is not None
        driver.switch()
