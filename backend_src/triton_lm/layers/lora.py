"""What a linear layer adds for its LoRAs, and how it learns which token uses which."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..kernels.reference.lora import LowRank
from ..kernels.table import Kernels


class _Choice(NamedTuple):
    loras: Tensor
    encoded: Tensor | None
    encoded_loras: Tensor | None
    copies: dict[tuple[bool, torch.device], Tensor]  # by whether they are `encoded_loras`

    def numbers_for(self, x: Tensor, device: torch.device) -> Tensor | None:
        """The LoRAs of the tokens in `x`. They go to each device of a split model once."""
        is_encoded = x is self.encoded
        loras = self.encoded_loras if is_encoded else self.loras
        if loras is not None and (is_encoded, device) not in self.copies:
            self.copies[is_encoded, device] = loras.to(device)
        return self.copies.get((is_encoded, device))


_choice: ContextVar[_Choice | None] = ContextVar("loras", default=None)
_are_skipped: ContextVar[bool] = ContextVar("loras_skipped", default=False)


@contextmanager
def using_loras(
    loras: Tensor | None, encoded: Tensor | None = None, encoded_loras: Tensor | None = None
) -> Iterator[None]:
    """Inside, each token gets the LoRA with its number in `loras`: [T], or [1] for all alike.

    Cross-attention reads `encoded`, an encoder's output, whose tokens have numbers of their own.
    """
    token = _choice.set(None if loras is None else _Choice(loras, encoded, encoded_loras, {}))
    try:
        yield
    finally:
        _choice.reset(token)


@contextmanager
def skipping_loras(skips: bool = True) -> Iterator[None]:
    """For a step in which no token has a LoRA. Inside, no LoRA's kernel is even launched."""
    token = _are_skipped.set(skips)
    try:
        yield
    finally:
        _are_skipped.reset(token)


@dataclass
class LayerLoras:
    """The `loras` of a layer. It is no module, so that accelerate does not try to offload it."""

    parts: dict[int, LowRank]  # by first output. A merged layer has one for each that it replaces
    kernels: Kernels

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        """y, the layer's result for x, with each token's update added in place."""
        choice = _choice.get()
        if choice is None or _are_skipped.get() or not x.numel():
            return y
        loras = choice.numbers_for(x, y.device)
        x = x.reshape(-1, x.shape[-1]).to(y.device)
        y = y.contiguous()
        if loras is None or len(loras) not in (1, len(x)):
            raise ValueError("a layer with a LoRA does not take one row for each token")
        loras = loras.expand(len(x))
        rows = y.view(len(x), -1)
        for start, updates in self.parts.items():
            if updates.down.device != y.device:  # only at load: accelerate chose where it runs
                updates.move_to(y.device)
            self.kernels.lora(x, rows[:, start : start + updates.up.shape[1]], updates, loras)
        return y

    def hook(self, layer: nn.Module, args: tuple[Tensor], y: Tensor) -> Tensor:
        """The forward hook of a layer that is not our own Linear."""
        return self.add(args[0], y)


def loras_of(layer: nn.Module) -> LayerLoras | None:
    return getattr(layer, "loras", None)
