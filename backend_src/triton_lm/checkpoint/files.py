"""Says which files in a checkpoint's folder are needed, and how to open them. No torch."""

import os
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from ..api.errors import SetupError
from .configs import ADAPTER_CONFIG, MODEL_CONFIG, inside, read_json
from .modules import modules_in_subfolders

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.tiktoken", "*.py"]
_TEMPLATES = "additional_chat_templates/*.jinja"
# transformers and peft load the first of these that exists, and no other weights.
_MODEL_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# Where a multi-token prediction head lies if it was added to weights that were saved without it.
HEAD_FILES = ("mtp.safetensors", "model-mtp.safetensors", "model_mtp.safetensors")
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


def is_folder(source: str) -> bool:
    """In settings, a folder is absolute or starts with ./ and anything else is a hub id."""
    return source.startswith(("/", "./"))


def native_path(path: str) -> Path:
    """A path that opens under any file-system encoding. Triton's stub has an ASCII one."""
    return Path(os.fsdecode(path.encode("utf-8", "surrogateescape")))


def files_of(folder: Path) -> list[Path]:
    """The files that loading needs, or none if the folder has no weights."""
    weights = weight_files(folder)
    for file in weights:
        if not file.is_file():
            raise SetupError(f"{str(file)!r} is missing, and the index of the weights names it")
    if not weights:
        return []
    small = [file for pattern in (*SMALL_FILES, _TEMPLATES) for file in folder.glob(pattern)]
    small = [file for file in small if not file.name.startswith("consolidated")]
    return sorted({*weights, *small, *_module_files(folder)})


def _module_files(folder: Path) -> list[Path]:
    modules = modules_in_subfolders(folder)
    files = [file for module in modules for file in (module.config, module.weights)]
    return [file for file in files if file and file.is_file()]


def weight_files(folder: Path) -> list[Path]:
    """The weights that will be loaded. An index comes before its shards, which may be absent."""
    weights = []
    for names in weight_choices(folder):
        if chosen := next((folder / name for name in names if (folder / name).is_file()), None):
            weights += [chosen, *(folder / shard for shard in shards_of(chosen))]
    heads = [folder / name for name in HEAD_FILES if weights and (folder / name).is_file()]
    return list(dict.fromkeys(weights + heads))


def weight_choices(folder: Path) -> list[tuple[str, ...]]:
    """The names that the weights may have, best first. A folder can hold a model and an adapter."""
    choices: list[tuple[str, ...]] = []
    if (config := folder / MODEL_CONFIG).is_file():
        named = read_json(config).get("transformers_weights")
        choices.append((inside(config, named),) if named else _MODEL_WEIGHTS)
    if (folder / ADAPTER_CONFIG).is_file():
        choices.append(_ADAPTER_WEIGHTS)
    return choices


def shards_of(file: Path) -> list[str]:
    """The files that an index names. Any other file of weights names none."""
    if not file.name.endswith(".index.json"):
        return []
    if not isinstance(weight_map := read_json(file).get("weight_map"), dict):
        raise SetupError(f"in {str(file)!r}, weight_map must be an object; repair it")
    return sorted({inside(file, name) for name in weight_map.values()})


def ascii_alias(folder: Path, resources: ExitStack) -> str:
    """An ASCII name for a folder, for Rust and C++ libraries that cannot take `native_path`s."""
    if str(folder).isascii():
        return str(folder)
    alias = Path(resources.enter_context(TemporaryDirectory(prefix="triton-lm-")), "folder")
    alias.symlink_to(folder.absolute())
    return str(alias)
