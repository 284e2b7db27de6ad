"""Loads a checkpoint that embeds, reranks or classifies."""

import inspect
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import transformers

from ..api.errors import SetupError
from ..api.settings import Settings
from ..checkpoint.recipe import read_recipe
from ..devices.memory.lease import Lease
from ..layers.edits import after_init
from ..quantization.quantizer import Quantizer
from .loaded import LoadedModel
from .loader import CheckpointLoader


class PoolingLoader(CheckpointLoader):
    """The model is a bare stack of layers, or has a head for classifying sequences."""

    def __init__(self, settings: Settings, model_dir: str, resources: ExitStack) -> None:
        super().__init__(settings, model_dir, resources)
        self.recipe = read_recipe(Path(self._folder), settings.task)

    def load(self, lease: Lease) -> LoadedModel:
        loaded = super().load(lease)
        if loaded.is_split:
            raise SetupError(needs_one_device(self._settings.task))
        return loaded

    def _auto_class(self) -> Any:
        if not self.recipe.pooling:
            return transformers.AutoModelForSequenceClassification
        has_own_code = "AutoModel" in getattr(self._config, "auto_map", ())
        if type(self._config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING and not has_own_code:
            return transformers.AutoModelForTextEncoding  # which leaves out T5's decoder
        return transformers.AutoModel

    def _skeleton(self) -> Any:
        skeleton = super()._skeleton()
        if self._has_unused_pooler(skeleton):
            _drop_pooler(skeleton)
        return skeleton

    def _read_weights(self, skeleton: Any, quantizer: Quantizer) -> Any:
        drops = self._has_unused_pooler(skeleton)
        with after_init(type(skeleton), _drop_pooler) if drops else nullcontext():
            return super()._read_weights(skeleton, quantizer)

    def _has_unused_pooler(self, model: Any) -> bool:
        """BERT's pooler serves only a head, so an embedder's checkpoint may lack it."""
        is_optional = "add_pooling_layer" in inspect.signature(type(model).__init__).parameters
        return is_optional and bool(self.recipe.pooling)


def needs_one_device(task: str) -> str:
    return (
        f"with --task {task} the weights must be on one device; "
        "free its memory, or choose a narrower --precision or --device-map cpu"
    )


def _drop_pooler(model: Any) -> None:
    model.pooler = None
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    model._keys_to_ignore_on_load_unexpected = {*ignored, r"pooler\."}
