"""A model in memory, with what the executor needs to know about it."""

import sys
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from ..api.settings import Device, is_split
from ..devices.platform import PLATFORMS, Platform
from ..kernels.table import Kernels
from ..logs import log
from ..quantization.precision import Precision


@dataclass
class LoadedModel:
    model: Any  # transformers' own class for the architecture
    precision: Precision
    dtype: torch.dtype  # of the activations: the precision's, or fp32 after upcasting
    context: int  # the most tokens in a sequence
    device: torch.device  # where inputs go and logits come back
    places: list[Device]  # of the weights
    # Set if the model is to be upcast: the dtype of its large float weights.
    half_dtype: torch.dtype | None = None
    is_shard: bool = False  # whether it is one rank's part of the model
    checked_lora: int = 0  # for the self-check: the LoRA that changes the most layers
    folder: str = ""  # of the checkpoint
    kernels: Kernels = field(default_factory=Kernels)
    fallbacks: list[str] = field(default_factory=list)

    @cached_property
    def platform(self) -> Platform:
        return PLATFORMS[self.device.type]

    def fall_back(self, message: str) -> None:
        """Report a fast path that this model has to do without."""
        log.warning("%s", message)
        if sys.exc_info()[0]:
            log.debug("that was caused by:", exc_info=True)
        self.fallbacks.append(message)

    @property
    def is_split(self) -> bool:
        """Whether accelerate moves tensors between places during a forward."""
        return is_split(self.places)
