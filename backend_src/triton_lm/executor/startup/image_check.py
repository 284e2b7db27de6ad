"""Compares our way with an image with the whole stock model's, and drops images if they differ."""

from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...api.errors import first_line
from ...images.processed import ProcessedImage
from ...kernels.blocks import blocks_for
from ...layers.edits import Edits
from ...loading.loaded import Vision
from ...loading.self_check import DIFFERENT_LOAD, SelfCheck, Unsupported, relative_error
from ..cache_spec import CacheConfig
from ..embedded_prompt import EmbeddedPrompt, Span
from ..runners.runner import Runner
from ..step import Chunk, Embedded, ForwardInput
from ..vision.encoder import Arguments, ImageEncoder
from ..vision.pieces import two_tiles_only
from ..vision.slices import add_pauses
from .tower import prepare_tower, speed_up_tower

_SIZE = 224, 56  # a narrow picture makes the fewest tiles
_TEXT_BEFORE = 5, 9, 7
_TEXT_AFTER = 11, 6, 14, 8, 21, 10, 13, 17  # whose logits are compared
_NUM_DECODED = 2  # of those


class ImageCheck:
    def __init__(self, runner: Runner, vision: Vision) -> None:
        """The text model must still have transformers' modules. Marks its two-way layers."""
        self._runner = runner
        self._loaded = runner.loaded
        self._encoder: ImageEncoder | None = ImageEncoder(self._loaded, vision.towers)
        self._is_skipped = self._loaded.findings.are_kept
        with self._dropping_images(), Edits() as edits:
            self._tower = prepare_tower(self._loaded, vision)
            if self._is_skipped:
                self._recall_two_way(self._encoder)
                return
            edits.set(self._loaded.model.config, "_attn_implementation", vision.stock_attention)
            self._image = vision.processor.process(_picture(), b"")
            self._run_stock(self._encoder)

    def checked_encoder(self, check: SelfCheck, eager: bool) -> ImageEncoder | None:
        """Call it once the runner has its fast paths. None if the model has to do without."""
        if encoder := self._encoder:
            with self._dropping_images():
                if not eager:
                    self._speed_up(encoder, check)
                if not self._is_skipped:
                    self._require_stock_logits(check)
                elif not self._loaded.findings.are_kept:
                    raise Unsupported(DIFFERENT_LOAD)
                add_pauses(encoder.towers.modules)
        return self._encoder

    @contextmanager
    def _dropping_images(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a model that we do not fit may fail in any way
            self._encoder = None
            self._loaded.drop_images(first_line(error))

    def _run_stock(self, encoder: ImageEncoder) -> None:
        inputs = _between_text(self._image)
        self._token_ids: list[int] = inputs["input_ids"][0].tolist()
        if len(self._token_ids) > self._loaded.context:
            raise Unsupported(f"an image needs a context of {len(self._token_ids)} tokens")
        own = self._image.span
        span = slice(own.start + len(_TEXT_BEFORE), own.stop + len(_TEXT_BEFORE))
        tensors = encoder.tensors(inputs)
        arguments: Arguments = {}
        note = self._loaded.model.get_decoder().register_forward_pre_hook(
            lambda module, args, kwargs: arguments.update(kwargs), with_kwargs=True
        )
        last_rows = {"logits_to_keep": len(_TEXT_AFTER)}  # the image's would take a gigabyte
        with note, two_tiles_only(encoder.towers.modules):
            output = encoder.run_model(tensors | last_rows, self._loaded.checked_lora)
        self._expected = output.logits[0, -len(_TEXT_AFTER) :].to(self._loaded.device)
        masks = _two_way_masks(arguments.get("attention_mask"))
        encoder.is_two_way = bool(masks)
        self._embedded = encoder.embedded(arguments, tensors["input_ids"], span)
        self._start = span.start
        if masks:
            self._mark_two_way(masks)
        layers = self._runner.cache.layers if self._runner.cache else []
        two_way = [layer.is_two_way for layer in layers]
        self._loaded.findings.values["two_way"] = encoder.is_two_way, two_way

    def _recall_two_way(self, encoder: ImageEncoder) -> None:
        encoder.is_two_way, two_way = self._loaded.findings.values["two_way"]
        layers = self._runner.cache.layers if self._runner.cache else []
        for layer, is_two_way in zip(layers, two_way, strict=True):
            layer.is_two_way = is_two_way

    def _mark_two_way(self, masks: dict[str, Tensor]) -> None:
        ahead = np.zeros(len(self._token_ids), np.int64)
        ahead[self._start : self._start + len(self._embedded.ahead)] = self._embedded.ahead
        cache = self._runner.cache
        if not cache or any(
            mask.triu(1).sum(1).tolist() != ahead.tolist() for mask in masks.values()
        ):
            raise Unsupported("its tokens see later ones in a way that our attention lacks")
        for layer in cache.layers:
            layer.is_two_way = ("sliding_attention" if layer.window else "full_attention") in masks

    def _speed_up(self, encoder: ImageEncoder, check: SelfCheck) -> None:
        def require_stock_vectors() -> None:
            if self._is_skipped:
                return
            with two_tiles_only(encoder.towers.modules):
                embedded = encoder.encode(self._image, self._loaded.checked_lora)
            _require_close(embedded, self._embedded, check.tolerance)
            self._embedded = embedded

        speed_up_tower(self._tower, require_stock_vectors)

    def _require_stock_logits(self, check: SelfCheck) -> None:
        """In steps: up to the middle of the image, the rest of the prompt, and two decodes."""
        runner = self._runner
        length = len(self._token_ids)
        span = Span(self._start, b"", self._embedded)
        prompt = EmbeddedPrompt([span])
        middle = prompt.whole_runs(0, (span.start + span.end) // 2)
        ends = [middle, *range(length - _NUM_DECODED, length + 1)]
        first_compared = length - len(_TEXT_AFTER)
        table = array("q", range(blocks_for(length)))
        rows = []
        with _room_for(runner, len(table)):
            for start, end in pairwise([0, *ends]):
                num_logits = max(0, end - max(start, first_compared))
                chunk = Chunk(
                    self._token_ids[start:end],
                    start,
                    num_logits,
                    table,
                    lora=self._loaded.checked_lora,
                    position_shift=prompt.shift_at(start),
                    embedded=prompt.cut(start, end),
                )
                rows.append(runner.forward(ForwardInput.of([chunk])).clone())
        error = relative_error(torch.cat(rows), self._expected)
        if error > check.tolerance:
            raise Unsupported(
                f"after an image, the logits differ from the stock model's by {error:.2g} of their "
                f"spread, where rounding explains {check.tolerance:.2g}"
            )


def _picture() -> Image.Image:
    """Smooth colours, which differ in each direction."""
    grey = Image.linear_gradient("L")
    bands = grey, grey.rotate(90), Image.radial_gradient("L")
    return Image.merge("RGB", bands).resize(_SIZE)


def _between_text(image: ProcessedImage) -> dict[str, Any]:
    """The image's inputs, with text on both sides."""
    token_ids = image.inputs["input_ids"]
    inputs = dict(image.inputs)
    for name, values in image.inputs.items():
        if values.shape == token_ids.shape:  # one for each token, such as its type
            of_text = 1 if name == "attention_mask" else 0
            sides = (0, 0), (len(_TEXT_BEFORE), len(_TEXT_AFTER))
            inputs[name] = np.pad(values, sides, constant_values=of_text)
    inputs["input_ids"] = np.concatenate([[_TEXT_BEFORE], token_ids, [_TEXT_AFTER]], axis=1)
    return inputs


def _two_way_masks(given: Any) -> dict[str, Tensor]:
    """By type of layer, the boolean [tokens, tokens] masks in which a token sees a later one."""
    kinds = "full_attention", "sliding_attention"
    masks = {}
    for kind, mask in (given if isinstance(given, dict) else dict.fromkeys(kinds, given)).items():
        if isinstance(mask, Tensor) and mask.ndim == 4:
            sees = mask[0, 0] if mask.dtype == torch.bool else mask[0, 0] == 0
            if sees.triu(1).any():
                masks[kind] = sees
    return masks


def _require_close(got: Embedded, expected: Embedded, tolerance: float) -> None:
    error = np.linalg.norm(got.vectors - expected.vectors) / np.linalg.norm(expected.vectors)
    if not error <= tolerance:
        raise Unsupported(f"an image's vectors differ from the stock model's by {error:.2g}")


@contextmanager
def _room_for(runner: Runner, num_blocks: int) -> Iterator[None]:
    """Inside, the runner's first cache has this many blocks."""
    small = CacheConfig((), runner.cache.config.num_blocks if runner.cache else 0, num_states=2)
    runner.allocate(replace(small, num_blocks=num_blocks))
    try:
        yield
    finally:
        runner.allocate(small)
