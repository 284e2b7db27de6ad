"""Turns Python's values into settings and requests, with the native names and defaults."""

import io
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from ..api.errors import RequestError, SetupError, brief, suggest
from ..api.loras import PREFIX
from ..api.request import WHOLE_CONFIG, Request
from ..api.settings import Settings
from ..contracts import native
from ..contracts.translation import Ask, build

Row = dict[str, Any]  # one prompt, with any parameters of its own

_LACKING = ("stream", "input_embeddings", "return_hidden_states")
_FIELDS = {"do_sample", *(t.name for t in native.INPUTS if t.name in Request.__dataclass_fields__)}
# The two that are left out do more than rename a field.
_ALIASES = {name: to for name, to in native.ALIASES.items() if name not in ("echo", "logprobs")}
_KNOWN = {*_FIELDS, *_ALIASES}


def read_settings(checkpoint: str | os.PathLike[str], given: Mapping[str, Any]) -> Settings:
    """By way of config.pbtxt's parameters, whose reader checks each name and type."""
    values = {"checkpoint": os.fspath(checkpoint), **given}
    loras = values.pop("lora", None) or {}
    if not isinstance(loras, Mapping):
        raise SetupError(f"lora must map each name to a folder or hub id, got {brief(loras)}")
    values |= {f"{PREFIX}{name}": source for name, source in loras.items()}
    parameters = {
        name: json.dumps(value) if isinstance(value, dict) else str(value)
        for name, value in values.items()
        if value is not None
    }
    return Settings.from_parameters(parameters)


def prompt_rows(prompts: Any) -> tuple[list[Row], bool]:
    """With whether it is one prompt, rather than a list of them."""
    items = [prompts] if isinstance(prompts, str | Mapping) else _listed("prompts", prompts)
    if items and isinstance(items[0], int):
        return [{"input_ids": items}], True
    rows = [_row("text_input" if isinstance(item, str) else "input_ids", item) for item in items]
    return rows, isinstance(prompts, str | Mapping)


def chat_rows(chats: Any) -> tuple[list[Row], bool]:
    """With whether it is one conversation, rather than a list of them."""
    if isinstance(chats, str | Mapping):
        raise RequestError("messages", f"must be a list of messages, got {brief(chats)}")
    items = _listed("messages", chats)
    if items and isinstance(items[0], Mapping) and "messages" not in items[0]:
        return [{"messages": items}], True
    return [_row("messages", item) for item in items], False


def _listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, bytes) or not isinstance(values, Iterable):
        raise RequestError(name, f"must be one prompt or a list of them, got {brief(values)}")
    return list(values.tolist() if hasattr(values, "tolist") else values)  # arrays and tensors


def _row(field: str, item: Any) -> Row:
    if isinstance(item, Mapping):
        return dict(item)
    return {field: item.tolist() if hasattr(item, "tolist") else item}


def check_names(row: Row) -> None:
    for name in row:
        if name in _LACKING:
            raise RequestError(name, "needs a server; leave it out")
        if name not in _KNOWN:
            raise RequestError(str(name)[:64], f"is not a parameter; {suggest(str(name), _KNOWN)}")


def ask_for(row: Row) -> Ask:
    check_names(row)
    row = {name: value for name, value in row.items() if value is not None}
    for name in ("stop_words", "bad_words"):
        if isinstance(row.get(name), str):
            row[name] = [row[name]]
    if isinstance(row.get("guided_decoding_guide"), dict):
        row["guided_decoding_guide"] = json.dumps(row["guided_decoding_guide"])
    if "images" in row:
        images = row["images"] if isinstance(row["images"], list | tuple) else [row["images"]]
        row["images"] = [_image_source(image) for image in images]
    return build([row], _ALIASES, defaults={"inherits": WHOLE_CONFIG})


def _image_source(image: Any) -> Any:
    """A string is never a path, since it may have come from someone else."""
    try:
        if isinstance(image, os.PathLike):
            return Path(image).read_bytes()
        if isinstance(image, Image.Image):
            file = io.BytesIO()
            savable = image.convert("RGB") if image.mode in ("CMYK", "YCbCr") else image
            savable.save(file, "PNG", compress_level=1, exif=image.getexif())
            return file.getvalue()
    except OSError as error:
        raise RequestError("images", f"cannot be read: {error}") from None
    return image
