"""Decides whether a checkpoint is loaded with its vision tower, and says why if it is not."""

from typing import Any

from ..api.errors import first_line
from ..api.settings import Settings
from ..images.processor import ImageProcessor, open_processor
from .architectures import auto_class, build_skeleton, reads_images
from .loaded import LoadedModel, Vision
from .towers import AUDIO, VISION, Towers


class VisionChoice:
    """Without images, a checkpoint loads as its class for text alone, if it has one."""

    def __init__(self, config: Any, folder: str, settings: Settings) -> None:
        self._config = config
        self._trust_remote_code = settings.trust_remote_code
        self._is_turned_off = reads_images(config) and settings.text_only
        self._processor: ImageProcessor | None = None
        self._obstacle = ""
        if reads_images(config) and not settings.text_only and settings.task == "generate":
            try:
                self._processor = open_processor(folder, None, settings.trust_remote_code)
                if self._processor:
                    self._require_usual_class()
            except Exception as error:  # such as a library that only the tower needs
                self.give_up(first_line(error))

    @property
    def with_images(self) -> bool:
        return self._processor is not None

    @property
    def unused_towers(self) -> tuple[str, ...]:
        return (AUDIO,) if self.with_images else (AUDIO, VISION)

    def give_up(self, reason: str) -> None:
        self._processor = None
        self._obstacle = reason

    def apply(self, loaded: LoadedModel, towers: Towers) -> None:
        """Give the model its `vision`, or the reason why it has none."""
        if self._processor:
            config = loaded.model.config
            for_tower = getattr(config, VISION, config)._attn_implementation
            loaded.vision = Vision(towers, self._processor, config._attn_implementation, for_tower)
        elif self._obstacle:
            loaded.drop_images(self._obstacle)
        elif self._is_turned_off:
            loaded.no_images = "this model was stamped with --text-only"

    def _require_usual_class(self) -> None:
        """The whole class must be the text's own with a tower before it, or text would pay."""
        config = self._config
        whole = build_skeleton(config, self._trust_remote_code, with_images=True)
        if getattr(config.get_text_config(decoder=True), "cross_attention_layers", None):
            raise ValueError(f"{config.model_type} reads images by cross-attention")
        if auto_class(config) is auto_class(config, with_images=True):
            return
        text = build_skeleton(config, self._trust_remote_code)
        if type(text) is type(whole):
            return
        has_same_text = type(whole.get_decoder()) is type(text.get_decoder())
        if not (has_same_text and Towers(whole, VISION).modules):
            raise ValueError(f"{type(whole).__name__} is not a vision tower before a text model")
