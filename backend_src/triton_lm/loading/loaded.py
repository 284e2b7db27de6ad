"""A model in memory, with what the executor needs to know about it."""

import sys
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ..api.settings import Device, is_split
from ..devices.platform import PLATFORMS, Platform
from ..images.processor import ImageProcessor
from ..kernels.table import Kernels
from ..layers.stages import Stages
from ..logs import log
from ..quantization.precision import Precision
from .findings import Findings
from .loras.slots import FolderSlots
from .towers import Towers


class Vision(NamedTuple):
    """What a model needs for images, beside its text model."""

    towers: Towers
    processor: ImageProcessor
    stock_attention: str  # as transformers has chosen it, for the text model and for the tower
    tower_attention: str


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
    stages: Stages | None = None  # of a split model, unless it has kept accelerate's hooks
    checked_lora: int = 0  # for the self-check: the LoRA that changes the most layers
    lora_slots: FolderSlots | None = None
    folder: str = ""  # of the checkpoint
    vision: Vision | None = None
    no_images: str = "this model reads only text"  # why `vision` is None
    kernels: Kernels = field(default_factory=Kernels)
    fallbacks: list[str] = field(default_factory=list)
    findings: Findings = field(default_factory=Findings)

    @cached_property
    def platform(self) -> Platform:
        return PLATFORMS[self.device.type]

    def fall_back(self, message: str) -> None:
        """Report a fast path that this model has to do without."""
        log.warning("%s", message)
        if sys.exc_info()[0]:
            log.debug("that was caused by:", exc_info=True)
        self.fallbacks.append(message)
        self.findings.discard()

    def drop_images(self, reason: str) -> None:
        self.vision = None
        self.no_images = f"this model serves only its text, since {reason}"
        self.fall_back(f"serving without images: {reason}")

    @property
    def is_split(self) -> bool:
        """Whether its weights are on several devices, or offloaded."""
        return is_split(self.places)

    @property
    def is_offloaded(self) -> bool:
        """Whether each forward fetches weights, from disk or for a GPU from host memory."""
        return "disk" in self.places or ("cpu" in self.places and self.device.type != "cpu")

    @property
    def has_accelerate_hooks(self) -> bool:
        """They hold on to the modules that fusions would replace, and rule out graphs."""
        return self.is_split and self.stages is None

    @property
    def devices(self) -> list[torch.device]:
        """Those that compute, starting with `device`."""
        if self.stages:
            return self.stages.devices
        gpus = [torch.device("cuda", place) for place in self.places if isinstance(place, int)]
        return gpus or [self.device]

    @property
    def last_device(self) -> torch.device | None:
        """Where the last hidden states are, if that is known."""
        if self.stages:
            return self.stages.last_device
        return None if self.is_split else self.device
