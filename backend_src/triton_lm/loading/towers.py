"""Finds the models inside a model that read images or sound, and takes them out or leaves them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import transformers
from torch import nn

from ..layers.edits import Edits, after_init, submodules

# A kind of tower is named by its part of the model's config.
VISION = "vision_config"
AUDIO = "audio_config"


class Towers:
    """Towers that have been taken out of a model, so that all else at load sees only its text."""

    def __init__(self, model: Any, *kinds: str) -> None:
        parts = [getattr(model.config, kind, None) for kind in kinds]
        config_classes = tuple(type(part) for part in parts if part is not None)
        self.modules = nn.ModuleDict()  # by their names in their parents
        self._parents: dict[str, nn.Module] = {}
        for parent, name, module in submodules(model):
            is_model = isinstance(module, transformers.PreTrainedModel)
            if is_model and isinstance(module.config, config_classes):
                self.modules[name] = module
                self._parents[name] = parent
                setattr(parent, name, nn.Module())

    def put_back(self) -> None:
        for name, parent in self._parents.items():
            setattr(parent, name, self.modules[name])

    @contextmanager
    def in_place(self) -> Iterator[None]:
        with Edits() as edits:
            for name, parent in self._parents.items():
                edits.set(parent, name, self.modules[name])
            yield


def built_without(model_class: Any, *kinds: str) -> AbstractContextManager[None]:
    """Inside, from_pretrained makes this class without these towers, and so never reads them."""

    def remove(model: Any) -> None:
        unused = {rf"(^|\.){name}\." for name in Towers(model, *kinds).modules}
        model._keys_to_ignore_on_load_unexpected = unused.union(
            model._keys_to_ignore_on_load_unexpected or ()
        )

    return after_init(model_class, remove)
