"""Measures what the largest image needs on a GPU, beside what a step of text does."""

import math
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import torch
from PIL import Image

from ...api.settings import format_size
from ...devices.machine import give_back_memory
from ...devices.memory import driver
from ...images.processed import ProcessedImage
from ...images.processor import ImageProcessor
from ...layers.collectives import smallest
from ...loading.loaded import LoadedModel
from ..vision.encoder import ImageEncoder

# Processors scale these down. Those that cut tiles make the most of them for one of the shapes.
_SIZES = (4096, 4096), (5120, 3072), (6144, 2048)
_SMALLEST_SIDE = 32
_SHARE = 0.5  # of the memory that the weights have left, so that the cache keeps the rest
_VECTOR_COPIES = 2  # a step has an image's vectors in fp32, and again in its own dtype


class ImageNeeds(NamedTuple):
    working: Counter[str]  # bytes by device. Steps run while an encoding pauses, so they add up
    extra_tokens: int = 0  # by which a step passes its budget, to hold a two-way image whole


def measure_images(loaded: LoadedModel, encoder: ImageEncoder, budget: int) -> ImageNeeds:
    """If that is too much, the model drops its images, and they need nothing.

    All ranks call it together.
    """
    assert loaded.vision
    image = largest_image(loaded.vision.processor, loaded.context)
    give_back_memory()
    free = {str(device): _free(device) for device in loaded.devices}
    needs = None
    with suppress(torch.OutOfMemoryError):
        needs = _needs(loaded, encoder, image, budget)
    give_back_memory()
    fits = needs is not None and all(needs.working[d] <= _SHARE * free[d] for d in free)
    if smallest(int(fits), loaded.device) if loaded.is_shard else fits:
        assert needs
        return needs
    loaded.drop_images(
        f"its largest image, of {len(image.token_ids)} tokens, needs over half of the "
        f"{format_size(min(free.values()))} that the weights have left on the GPU; try a smaller "
        "--precision or --max-model-len, or lower the size in the checkpoint's processor config"
    )
    return ImageNeeds(Counter())


def largest_image(processor: ImageProcessor, context: int) -> ProcessedImage:
    """The one with the most tokens. Any that is longer than the context is never encoded."""
    images = (_within(context, processor, *size) for size in _SIZES)
    return max(images, key=lambda image: len(image.token_ids))


def _within(context: int, processor: ImageProcessor, width: int, height: int) -> ProcessedImage:
    while True:
        image = processor.process(Image.new("RGB", (width, height), "grey"), b"")
        length = len(image.token_ids)
        if length <= context or height <= _SMALLEST_SIDE:
            return image
        scale = min(0.95, math.sqrt(context / length))
        width = int(width * scale)
        height = int(height * scale)


def _needs(
    loaded: LoadedModel, encoder: ImageEncoder, image: ProcessedImage, budget: int
) -> ImageNeeds:
    embedded = encoder.encode(image, loaded.checked_lora)
    # torch has kept what that needed at its peak.
    working = Counter({str(device): driver.spare_in_torch(device) for device in loaded.devices})
    extra_tokens = int(embedded.ahead.max())
    token_bytes = _VECTOR_COPIES * embedded.vectors[0].nbytes
    working[str(loaded.device)] += (budget + extra_tokens) * token_bytes
    return ImageNeeds(working, extra_tokens)


def _free(device: torch.device) -> int:
    return driver.total_and_free(device.index if device.type == "cuda" else device.type)[1]
