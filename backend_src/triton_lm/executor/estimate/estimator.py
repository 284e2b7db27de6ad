"""Takes an outline through the load's own placement and sizing of the cache."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from ...api.errors import first_line
from ...api.settings import Device, Settings
from ...devices.memory import driver
from ...devices.memory.plan import Holder, NoRoomError
from ...kernels.cpu import library
from ...loading.architectures import quantization_of
from ...loading.loras.slots import slot_bytes
from ...loading.placement import Placement, place, working_bytes
from ...loading.pooling import needs_one_device
from ...quantization.precision import Precision, choose_precision
from ...quantization.quantizer import AdapterUse, Quantizer
from ..cache_spec import CacheConfig, CacheSpec
from ..startup.capacity import CacheSizer, default_cpu_room
from ..startup.fast_paths import cache_dtype_of
from .hardware import Hardware
from .outline import Outline
from .specs import DEVICE, learn_specs
from .weights import Storage

_KEY = "estimate"  # among a card's holders
_STORED_ERROR = 0.1  # a quantized checkpoint may be this much smaller than its config suggests


@dataclass
class Estimate:
    """For one rank."""

    precision: Precision
    weights: int  # in bytes, with the tower, the draft head and the LoRA slots
    cache: CacheConfig | None = None
    refusal: str = ""  # why the load would fail
    is_offloaded: bool = False
    unknown: str = ""  # why the cache's size cannot be told


class Estimator:
    def __init__(self, outline: Outline, settings: Settings, hardware: Hardware) -> None:
        self.outline = outline
        self.settings = settings
        self.hardware = hardware
        self._stored = quantization_of(outline.config)
        self._vocab_size = outline.config.get_text_config(decoder=True).vocab_size
        self._specs: dict[tuple[int, int], tuple[CacheSpec, ...]] = {}  # by the dtypes' sizes

    def precision(self, name: str) -> Precision:
        hardware = self.hardware
        return choose_precision(name, self.outline.config, bool(hardware.gpus), hardware.has_bf16)

    def place(self, precision: Precision) -> Placement:
        """Raises as the load would, before it reads the weights."""
        size = self._bytes_as_read(precision)
        gpus, card_of, _ = self.hardware
        return place(self.settings, precision, size, self._vocab_size, card_of, gpus)

    def estimate(self, precision: Precision) -> Estimate:
        result = Estimate(precision, self._weights(precision))
        try:
            placed = self.place(precision).weights
            devices = [device for device in placed if device != "cpu" or not self.hardware.gpus]
            resident = sum(placed[device] for device in devices)
            result.is_offloaded = resident < self._bytes_as_read(precision)
            task = self.settings.task
            if task != "generate" and sum(size > 0 for size in placed.values()) > 1:
                return replace(result, refusal=needs_one_device(task))
            if task != "generate" or result.is_offloaded:
                return result
            try:
                specs = self._specs_in(precision)
            except Exception as error:  # a forward without values may fail in any way
                return replace(result, unknown=first_line(error))
            result.cache = self._cache(specs, devices, result.weights)
        except NoRoomError as error:
            result.refusal = str(error)
        return result

    @cached_property
    def _has_cpu_kernels(self) -> bool:
        return not (self.hardware.gpus or self.settings.eager) and library.load() is not None

    def _bytes_as_read(self, precision: Precision) -> int:
        settings = self.settings
        model = self.outline.model
        if self._stored:
            size = int(Storage(precision, self._stored).bytes_of(model) * (1 - _STORED_ERROR))
        else:
            adapter = AdapterUse.SPARES_EXPERTS if settings.adapter else AdapterUse.NONE
            is_shard = settings.tensor_parallel > 1
            size = Quantizer(precision, model, settings.eager, adapter, is_shard).weight_bytes()
        size += self._slot_bytes(precision)
        return (size + self.outline.towers.bytes_in(precision.dtype)) // settings.tensor_parallel

    def _weights(self, precision: Precision) -> int:
        outline = self.outline
        half = self._half_dtype(precision)
        storage = Storage(precision, self._stored, self._has_cpu_kernels, half)
        size = storage.bytes_of(outline.model, outline.splits, self.settings.tensor_parallel)
        if outline.head:
            size += storage.bytes_of(outline.head)
        return size + outline.towers.bytes_in(half or precision.dtype) + self._slot_bytes(precision)

    def _slot_bytes(self, precision: Precision) -> int:
        with self.outline.towers.in_place():
            return slot_bytes(self.outline.model, self.settings, precision)

    def _half_dtype(self, precision: Precision) -> torch.dtype | None:
        """As the loader's, but by the dtype that the config names."""
        if not self._has_cpu_kernels or precision.prequantized:
            return None
        dtype: Any = precision.dtype
        if dtype == torch.float32:
            dtype = self.outline.config.dtype
        return dtype if dtype in (torch.float16, torch.bfloat16) else None

    def _specs_in(self, precision: Precision) -> tuple[CacheSpec, ...]:
        half = self._half_dtype(precision)
        dtype = torch.float32 if half else precision.dtype  # a CPU upcasts its activations
        cache_dtype = cache_dtype_of(precision, half)
        key = dtype.itemsize, cache_dtype.itemsize
        if key not in self._specs:
            self._specs[key] = learn_specs(self.outline, self.settings, dtype, cache_dtype)
        return self._specs[key]

    def _cache(
        self, specs: tuple[CacheSpec, ...], devices: list[Device], weights: int
    ) -> CacheConfig:
        """Several GPUs count as one, as if the layers filled them evenly."""
        settings = self.settings
        sizer = CacheSizer(specs, settings, self.outline.context)
        wants = sizer.wants(DEVICE)
        first, *others = map(self.hardware.card_of, devices)
        if devices == ["cpu"] and not driver.card_id("cpu"):
            free = (first.free // settings.tensor_parallel) - weights
            default = default_cpu_room(free, wants, self.outline.with_images)
            return sizer.fit({DEVICE: free if settings.kv_cache_memory else default})
        free = first.free + sum(card.obtainable for card in others) - weights
        gpus = [device for device in devices if device != "cpu"]
        working = sum(working_bytes(settings, self._vocab_size, gpu == gpus[0]) for gpu in gpus)
        holder = Holder(_KEY, 0, working=working, wants=wants)
        card = replace(first, free=free).with_holder(_KEY, holder)
        return sizer.fit({DEVICE: max(0, min(card.shares()[_KEY], card.room))})
