"""Refuses a checkpoint or an adapter whose files are damaged. It reads no tensor. No torch."""

import json
import os
import pickle
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from safetensors import safe_open
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer

from ..api.errors import SetupError, first_line
from ..api.settings import Settings
from ..checkpoint.configs import MODEL_CONFIG, TOKENIZER_CONFIG, read_configs
from ..checkpoint.eagle import read_eagle
from ..checkpoint.files import is_folder, shards_of, weight_files
from ..checkpoint.hub import cached
from ..checkpoint.modules import DENSE_WEIGHTS, modules_in_subfolders

_LFS_POINTER = b"version https://git-lfs"
_SHARD = re.compile(r".*-\d+-of-(\d+)\.\w+")
# What transformers makes a tokenizer from, if there is no tokenizer.json.
_VOCABULARIES = ("*.model", "*.spm", "*.tiktoken", "tekken.json", "vocab*.json", "vocab.txt")
_TOKENIZER_EXTRAS = ("special_tokens_map.json", "added_tokens.json")
_NO_VOCABULARY = ("ByT5Tokenizer", "CanineTokenizer", "PerceiverTokenizer", "MyT5Tokenizer")
_ITEM_BYTES = {"Double": 8, "Long": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2, "Short": 2}


def require_intact(settings: Settings, model_dir: Path = Path()) -> None:
    """Check all that these settings will load. Of a hub model, that is what the cache holds."""
    for source, revision in settings.sources:
        folder = model_dir / source if is_folder(source) else cached(source, revision)
        if folder is None:
            continue
        for file in weight_files(folder):
            if file.name.endswith(".index.json"):
                _require_every_shard(file)
            elif file.is_file():  # `files_of` names a shard that a folder lacks
                _check(file, _read_weights)
        if settings.task == "embed":
            _require_dense_weights(folder, is_whole=is_folder(source))
        vocabulary = _vocabulary_files(folder)
        extras = [folder / name for name in _TOKENIZER_EXTRAS if os.path.lexists(folder / name)]
        for file in (*extras, *vocabulary):
            _check(file, _read_vocabulary)
        is_draft_model = source == settings.draft_model and not read_eagle(folder)
        if is_folder(source) and (source == settings.checkpoint or is_draft_model):
            _require_tokenizer(folder, {file.name for file in vocabulary})


def _require_every_shard(index: Path) -> None:
    names = shards_of(index)
    counts = [int(match[1]) for match in map(_SHARD.fullmatch, names) if match]
    # A few exporters count from 0, and so have one shard more than their names say.
    count = max(counts, default=1)
    if len(names) < count:
        raise SetupError(
            f"{str(index)!r} lists {len(names)} of {count} shards; save the checkpoint again"
        )


def _require_dense_weights(folder: Path, is_whole: bool) -> None:
    for module in modules_in_subfolders(folder):
        if module.weights:
            _check(module.weights, _read_weights)
        elif module.kind == "Dense" and is_whole:
            file = module.folder / DENSE_WEIGHTS[0]
            raise SetupError(f"{str(file)!r} is missing; copy the checkpoint with its subfolders")


def _vocabulary_files(folder: Path) -> list[Path]:
    """Only the files that transformers will read. A broken one beside them does no harm."""
    if os.path.lexists(folder / "tokenizer.json"):
        return [folder / "tokenizer.json"]
    return [file for pattern in (*_VOCABULARIES, "merges.txt") for file in folder.glob(pattern)]


def _require_tokenizer(folder: Path, found: set[str]) -> None:
    configs = read_configs(folder)
    config = configs[MODEL_CONFIG] | configs.get(TOKENIZER_CONFIG, {})
    brings_code = "auto_map" in configs.get(TOKENIZER_CONFIG, {})
    if brings_code or config.get("tokenizer_class") in _NO_VOCABULARY:
        return
    if not found:
        raise SetupError(
            f"{str(folder)!r} has no tokenizer files, such as tokenizer.json; "
            "save the tokenizer beside the weights"
        )
    for present, missing in (("vocab.json", "merges.txt"), ("merges.txt", "vocab.json")):
        if found == {present}:
            raise SetupError(f"{str(folder / missing)!r} is missing; save the tokenizer again")


def _check(file: Path, read: Callable[[Path], object]) -> None:
    try:
        with file.open("rb") as stream:
            start = stream.read(len(_LFS_POINTER))
    except OSError as error:
        raise SetupError(f"cannot read {str(file)!r} ({error.strerror})") from None
    if start == _LFS_POINTER:
        raise SetupError(f"{str(file)!r} is a Git LFS pointer; run git lfs pull")
    if not start:
        raise SetupError(f"{str(file)!r} is empty; copy or download it again")
    try:
        read(file)
    except Exception as error:  # each library has its own, and tokenizers raises Exception itself
        raise SetupError(
            f"{str(file)!r} is cut short or damaged ({first_line(error)}); "
            "copy or download it again"
        ) from None


def _read_vocabulary(file: Path) -> None:
    content = file.read_bytes()
    if file.name == "tokenizer.json":
        Tokenizer.from_str(content.decode())
    elif file.suffix == ".json":
        json.loads(content.decode())
    elif file.suffix in (".model", ".spm") and content.startswith(b"\n"):  # tiktoken's is text
        SentencePieceProcessor(model_proto=content)


def _read_weights(file: Path) -> None:
    if file.suffix == ".safetensors":
        with safe_open(file, "numpy") as tensors:  # which compares the header with the file's size
            if not tensors.keys():
                raise ValueError("it holds no tensors")
        return
    with file.open("rb") as stream:
        is_zip = stream.read(2) == b"PK"
        stream.seek(0)
        if is_zip:
            zipfile.ZipFile(stream).close()  # its table of contents is at the end
        elif (size := _size_of_pickles(stream)) > file.stat().st_size:
            raise ValueError(f"it should have {size} bytes")


def _size_of_pickles(stream: BinaryIO) -> int:
    """torch's format before 1.6 is five pickles, and then each storage after an 8-byte length."""
    sizes: dict[str, int] = {}
    for _ in range(5):
        _StorageSizes(stream, sizes).load()
    return stream.tell() + sum(8 + size for size in sizes.values())


class _Inert(dict[Any, Any]):
    """Stands for every class and function that a pickle names, so none of them runs."""

    def __init__(self, *arguments: object) -> None:
        pass


class _StorageSizes(pickle.Unpickler):
    def __init__(self, stream: BinaryIO, sizes: dict[str, int]) -> None:
        super().__init__(stream)
        self._sizes = sizes

    def find_class(self, module: str, name: str) -> type:
        return type(name, (_Inert,), {})

    def persistent_load(self, reference: Any) -> None:
        _, storage_class, key, _, count, *_ = reference
        kind = storage_class.__name__.removesuffix("Storage")
        self._sizes[key] = count * _ITEM_BYTES.get(kind, 1)
