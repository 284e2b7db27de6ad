"""Room in the layers' stacks for LoRAs that come and go. It is written in place, for the graphs.

Each slot has `max_lora_rank` rows in every stack, and two numbers. The first is its LoRA's. The
second owns the rows that this LoRA leaves unused, and no token ever has it. So the kernels take a
slot for a LoRA like any other, and read no more than its true rank.
"""

from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from ...api.errors import SetupError
from ...api.loras import ReadLora
from ...api.settings import Settings
from ...kernels.reference.lora import LowRank
from ...layers.linear import matrix_of
from ...quantization.precision import Precision
from .folder_reader import FolderReader, Shape
from .reader import Factors

# A LoRA on kv_b_proj rules out the compressed cache. Experts do not take a row for each token.
_LEFT_OUT = {"kv_b_proj", "experts"}
_PROBE_RANK = 4


def slot_shapes(skeleton: Any, settings: Settings) -> dict[str, Shape]:
    """The layers that get slots, by path."""
    if not settings.lora_folder:
        return {}
    head = skeleton.get_output_embeddings()
    shapes = {
        path: Shape(*matrix_of(layer, layer.weight).shape)
        for path, layer in skeleton.named_modules()
        if isinstance(layer, torch.nn.Linear | Conv1D) and layer is not head
    }
    if not settings.lora_targets:
        return {path: it for path, it in shapes.items() if _LEFT_OUT.isdisjoint(path.split("."))}
    chosen: dict[str, Shape] = {}
    for target in map(str.strip, settings.lora_targets.split(",")):
        named = {path: it for path, it in shapes.items() if f".{path}".endswith(f".{target}")}
        if not named:
            known = ", ".join(sorted({path.rpartition(".")[2] for path in shapes}))
            raise SetupError(f"lora_targets has {target!r}; the linear layers are {known}")
        chosen |= named
    return chosen


def lora_dtype(precision: Precision) -> torch.dtype:
    """In fp32 nothing is rounded. Any other precision is coarser than 16 bits for a LoRA."""
    is_exact = precision.name == "fp32" or precision.dtype.itemsize == 2
    return precision.dtype if is_exact else torch.float16


def slot_bytes(skeleton: Any, settings: Settings, precision: Precision) -> int:
    """Of all slots."""
    widths = sum(map(sum, slot_shapes(skeleton, settings).values()))
    return settings.lora_slots * settings.max_lora_rank * widths * lora_dtype(precision).itemsize


class FolderSlots:
    """The executor's LoraSlots."""

    def __init__(self, reader: FolderReader, settings: Settings) -> None:
        first = len(settings.lora) + 1
        self.numbers = range(first, first + 2 * settings.lora_slots, 2)
        self.num_layers = len(reader.shapes)
        self._reader = reader
        self._rank = settings.max_lora_rank
        self._stacks: dict[str, LowRank] = {}
        self._thread = ThreadPoolExecutor(1)

    def blanks(self) -> Iterator[tuple[str, dict[int, Factors]]]:
        """What to add to the end of each layer's stack, by number."""
        zero = torch.zeros((), dtype=self._reader.dtype)
        for path, (outputs, inputs) in self._reader.shapes.items():
            blank = Factors(zero.expand(self._rank, inputs), zero.expand(outputs, self._rank), 0)
            yield path, {number + 1: blank for number in self.numbers}

    def take_over(self, stacks: Mapping[str, LowRank]) -> None:
        """The first slot gets a random LoRA, by which the checks at load cover every layer."""
        self._stacks = {path: stacks[path] for path in self._reader.shapes}
        generator = torch.Generator().manual_seed(0)
        rank = min(self._rank, _PROBE_RANK)
        for path, (outputs, inputs) in self._reader.shapes.items():
            down = torch.randn(rank, inputs, generator=generator) / inputs**0.5
            up = torch.randn(outputs, rank, generator=generator)
            self._write_layer(stacks[path], self.numbers[0], Factors(down, up, 0.02))

    def read(self, name: str) -> Future[ReadLora]:
        return self._thread.submit(self._reader.read, name)

    def write(self, number: int, read: ReadLora) -> Iterator[None]:
        for path, stack in self._stacks.items():
            self._write_layer(stack, number, read.factors.get(path))
            yield

    @torch.inference_mode()
    def _write_layer(self, stack: LowRank, number: int, factors: Factors | None) -> None:
        start = len(stack.down) - self._rank * (len(self.numbers) - self.numbers.index(number))
        end = start + (len(factors.down) if factors else 0)
        stack.bounds[number + 1] = end
        stack.owners[start:end] = number
        stack.owners[end : start + self._rank] = number + 1
        if factors:
            up = factors.up if stack.output_order is None else factors.up[stack.output_order]
            stack.down[start:end] = factors.down
            stack.up[start:end] = up.T
            stack.scales[start:end] = factors.scale
