"""Runs a vision-language model's own forward on one image, as far as its text model.

What that forward hands to the text model is all that we need: the embeddings, in which the tower's
vectors have replaced the placeholders', and their positions. So no architecture needs code here.
"""

from typing import Any

import numpy as np
import torch
from greenlet import getcurrent
from torch import Tensor

from ...images.processed import ProcessedImage
from ...layers.edits import Edits
from ...layers.lora import using_loras
from ...loading.loaded import LoadedModel
from ...loading.towers import Towers
from ..runners.vectors import DEEP_VECTORS
from ..step import Embedded, Ints

Arguments = dict[str, Any]  # of a forward


class _Reached(Exception):
    """Ends the forward at the text model."""


class ImageEncoder:
    def __init__(self, loaded: LoadedModel, towers: Towers) -> None:
        self.towers = towers
        self.is_two_way = False  # whether an image's tokens see each other in some layers
        self._loaded = loaded

    def encode(self, image: ProcessedImage, lora: int) -> Embedded:
        """For the image's span. Its positions count from the span's first."""
        inputs = self.tensors(image.inputs)
        arguments = self.text_arguments(inputs, lora)
        return self.embedded(arguments, inputs["input_ids"], image.span)

    def tensors(self, arrays: dict[str, Any]) -> Arguments:
        loaded = self._loaded
        tensors = {
            name: torch.tensor(array, device=loaded.device) for name, array in arrays.items()
        }
        return {n: x.to(loaded.dtype) if x.is_floating_point() else x for n, x in tensors.items()}

    def run_model(self, inputs: Arguments, lora: int) -> Any:
        """The whole model's own forward."""
        model = self._loaded.model
        loras = torch.tensor([lora], device=self._loaded.device)
        with self.towers.in_place(), using_loras(loras), Edits() as edits:
            if hasattr(model.base_model, "rope_deltas"):  # Qwen would keep them for the next call
                edits.set(model.base_model, "rope_deltas", None)
            return model(**inputs, use_cache=False)

    def text_arguments(self, inputs: Arguments, lora: int) -> Arguments:
        """What the model gives to its text model for these inputs."""
        caller = id(getcurrent())  # a greenlet that held itself would never be dropped

        def stop(module: Any, args: Any, kwargs: Arguments) -> None:
            if id(getcurrent()) == caller:  # steps run while an encoding pauses
                raise _Reached(kwargs)

        text_model = self._loaded.model.get_decoder()
        try:
            with text_model.register_forward_pre_hook(stop, with_kwargs=True, prepend=True):
                self.run_model(inputs, lora)
        except _Reached as reached:
            arguments: Arguments = reached.args[0]
            return arguments
        raise RuntimeError("the model does not call its text model")

    def embedded(self, arguments: Arguments, token_ids: Tensor, span: slice) -> Embedded:
        """`token_ids` is [1, tokens], and has no image outside of `span`."""
        embeddings: Tensor = arguments["inputs_embeds"][0, span]
        ordinary = self._loaded.model.get_input_embeddings()(token_ids[:, span])[0]
        is_given = (embeddings != ordinary.to(embeddings.device)).any(-1)
        layers = [embeddings[is_given], *(arguments.get(DEEP_VECTORS) or ())]
        vectors = np.stack([layer.float().numpy(force=True) for layer in layers], axis=1)
        places = is_given.nonzero()[:, 0].numpy(force=True)
        length = len(embeddings)
        position_ids = arguments.get("position_ids")
        if position_ids is not None and position_ids.ndim == 3:  # [axes, 1, tokens]
            positions = position_ids[:, 0, span].numpy(force=True) - span.start
        else:
            positions = np.arange(length)[None]
        ahead = _to_end_of_run(places, length) if self.is_two_way else np.zeros(length, np.int64)
        return Embedded(places, vectors, positions, ahead)


def _to_end_of_run(places: Ints, length: int) -> Ints:
    """[length] how many of the places follow each one without a gap. Other tokens get 0."""
    ahead = np.zeros(length, np.int64)
    for run in np.split(places, np.flatnonzero(np.diff(places) > 1) + 1):
        ahead[run] = np.arange(len(run))[::-1]
    return ahead
