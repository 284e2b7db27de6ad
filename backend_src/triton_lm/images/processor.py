"""Runs the checkpoint's own processor on one image. It needs torch, but no torchvision."""

import copy
import importlib
import json
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from numpy.typing import NDArray
from PIL import Image

from ..api.errors import RequestError, SetupError, first_line
from ..checkpoint.configs import MODEL_CONFIG, TOKENIZER_CONFIG
from ..checkpoint.errors import explained
from ..text.images import ImageMarkup
from .files import read_image
from .processed import ProcessedImage

_PROCESSOR_CONFIG = "processor_config.json"
_IMAGE_CONFIG = "preprocessor_config.json"  # which held the image processor before transformers 5
_REPLACEMENTS = "text_replacement_offsets"
_SAMPLE_SIZE = 224, 56


class ImageProcessor:
    def __init__(self, processor: Any, filler_id: int) -> None:
        """`filler_id` is the token whose embeddings the tower replaces."""
        self._processor = processor
        self._filler_id = filler_id
        self._placeholder = str(processor.image_token)
        self._filler = processor.tokenizer.convert_ids_to_tokens(filler_id)

    @cached_property
    def markup(self) -> ImageMarkup:
        templates = self._processor.chat_template or ""
        return ImageMarkup(self._placeholder, self._filler, templates, self._takes_several())

    def _takes_several(self) -> bool:
        """LLaVA-OneVision cuts an image into tiles only if it is the prompt's only one."""
        picture = Image.new("RGB", _SAMPLE_SIZE)
        counts: list[int] = []
        for count in (1, 2):
            try:
                outputs = self._processor(
                    text=[self._placeholder * count],
                    images=[[picture] * count],
                    return_tensors="pt",
                )
            except Exception:  # a processor may refuse in any way
                return False
            counts.append(outputs["input_ids"][0].tolist().count(self._filler_id))
        return counts[1] == 2 * counts[0]

    def process_file(self, field: str, data: bytes, digest: bytes) -> ProcessedImage:
        image = read_image(field, data)
        try:
            return self.process(image, digest)
        except Exception as error:  # as for a size that it cannot cut into patches
            problem = f"the model's processor refused the image: {first_line(error)[:300]}"
            raise RequestError(field, problem) from None

    def process(self, image: Image.Image, digest: bytes) -> ProcessedImage:
        outputs = self._processor(
            text=[self._placeholder],
            images=[image],
            add_special_tokens=False,
            return_text_replacement_offsets=True,
            return_tensors="pt",  # the only kind that every processor gives
        )
        replacements = outputs.pop(_REPLACEMENTS, None)
        inputs = {name: _compact(name, value) for name, value in outputs.items()}
        ids = inputs["input_ids"][0]
        filled = np.flatnonzero(ids == self._filler_id)
        if not len(filled):
            raise ValueError(f"it wrote no {self._filler}")
        if replacements and replacements[0]:
            text = replacements[0][0]["replacement"]
        else:
            text = self._processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return ProcessedImage(digest, inputs, slice(int(filled[0]), int(filled[-1]) + 1), text)


def has_processor(folder: Path) -> bool:
    """It reads two small files, and needs no torch."""
    is_nested = "image_processor" in _read(folder, _PROCESSOR_CONFIG)
    return is_nested or "image_processor_type" in _read(folder, _IMAGE_CONFIG)


def open_processor(
    folder: Path | str, tokenizer: Any, trust_remote_code: bool
) -> ImageProcessor | None:
    """None if the checkpoint has no image processor. With no `tokenizer`, it loads its own."""
    folder = Path(folder)
    if not has_processor(folder):
        return None
    with explained("image processor"):
        processor = stock_processor(folder, tokenizer, trust_remote_code)
        if not getattr(processor, "image_token", None):
            raise SetupError(f"{type(processor).__name__} has no placeholder for an image")
        config = _read(folder, MODEL_CONFIG)
        named = config.get("image_token_id", config.get("image_token_index"))
        return ImageProcessor(processor, processor.image_token_ids[0] if named is None else named)


def stock_processor(folder: Path, tokenizer: Any, trust_remote_code: bool) -> Any:
    """As AutoProcessor does, but with None for the parts that read video and audio."""
    options: dict[str, Any] = {"trust_remote_code": trust_remote_code}
    stock = _stock_class(folder)
    if stock is None:
        return transformers.AutoProcessor.from_pretrained(folder, **options)
    parts = dict.fromkeys(stock.get_attributes())
    parts["image_processor"] = transformers.AutoImageProcessor.from_pretrained(folder, **options)
    if tokenizer is None:
        parts["tokenizer"] = transformers.AutoTokenizer.from_pretrained(folder, **options)
    else:
        parts["tokenizer"] = copy.deepcopy(tokenizer)  # processors add tokens and set padding
    lenient: Any = type(
        stock.__name__, (stock,), {"check_argument_for_proper_class": lambda *_: None}
    )
    settings, _ = stock.get_processor_dict(folder)
    return lenient.from_dict(settings | parts)


def _stock_class(folder: Path) -> Any:
    """The checkpoint's processor class, or None if transformers has none of that name."""
    from transformers.models.auto.configuration_auto import model_type_to_module_name
    from transformers.models.auto.processing_auto import (  # type: ignore[attr-defined]
        PROCESSOR_MAPPING_NAMES,
    )

    files = (_PROCESSOR_CONFIG, _IMAGE_CONFIG, TOKENIZER_CONFIG, MODEL_CONFIG)
    names = (_read(folder, file).get("processor_class") for file in files)
    usual = PROCESSOR_MAPPING_NAMES.get(_read(folder, MODEL_CONFIG).get("model_type", ""))
    name = next(filter(None, names), usual)
    for model_type, known in PROCESSOR_MAPPING_NAMES.items():
        if known == name:
            module = _processing_module(model_type_to_module_name(model_type))
            if hasattr(module, known):
                return getattr(module, known)
    return None


def _processing_module(family: str) -> Any:
    """It is imported by its path: by its name, a class is a dummy if it lists torchvision."""
    package = f"transformers.models.{family}"
    name = f"{package}.processing_{family}"
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name == name:  # this family uses another's processor
            return None
        if not str(error.name).startswith("torchvision"):
            raise
    # Pixtral's imports a helper from its torchvision backend, which its PIL backend has too.
    backend = f"{package}.image_processing_{family}"
    sys.modules[backend] = importlib.import_module(f"{package}.image_processing_pil_{family}")
    try:
        return importlib.import_module(name)
    finally:
        del sys.modules[backend]


def _read(folder: Path, name: str) -> dict[str, Any]:
    if not (folder / name).is_file():
        return {}
    with explained(name):
        return dict(json.loads((folder / name).read_bytes()))


def _compact(name: str, value: Any) -> NDArray[Any]:
    """A mask of pixels comes in int64, and so is almost as large as the pixels."""
    array = np.asarray(value)
    is_pixel_mask = name.startswith("pixel") and name.endswith("mask")
    return np.ascontiguousarray(array, bool if is_pixel_mask else None)
