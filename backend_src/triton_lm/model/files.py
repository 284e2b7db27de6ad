"""Finds a checkpoint's files, on disk or on the hub. No torch."""

import glob
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from ..api.errors import SetupError, brief, first_line
from .configs import ADAPTER_CONFIG, MODEL_CONFIG, read_json

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.tiktoken", "*.py"]
_TEMPLATES = "additional_chat_templates/*.jinja"
# Exports for other runtimes. In the hub's patterns, * also matches a slash.
_UNUSED = [
    "consolidated*.json",
    *(f"*/{pattern}" for pattern in _SMALL_FILES if pattern != "*.jinja"),
]
# transformers and peft load the first of these that exists, and no other weights.
_MODEL_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


def is_folder(source: str) -> bool:
    """In settings, a folder is absolute or starts with ./ and anything else is a hub id."""
    return source.startswith(("/", "./"))


def native_path(path: str) -> Path:
    """A path that opens under any file-system encoding. Triton's stub has an ASCII one."""
    return Path(os.fsdecode(path.encode("utf-8", "surrogateescape")))


def files_of(folder: Path) -> list[Path]:
    """The files that loading needs, or none if the folder has no weights."""
    weights = []
    for names in _weight_choices(folder):
        if chosen := next((folder / name for name in names if (folder / name).is_file()), None):
            weights += [chosen, *(folder / shard for shard in _shards(chosen))]
    for file in weights:
        if not file.is_file():
            raise SetupError(f"{str(file)!r} is missing, and the index of the weights names it")
    if not weights:
        return []
    small = [file for pattern in (*_SMALL_FILES, _TEMPLATES) for file in folder.glob(pattern)]
    return sorted({*weights, *(file for file in small if not file.name.startswith("consolidated"))})


def _weight_choices(folder: Path) -> list[tuple[str, ...]]:
    """The names that the weights may have, best first. A folder can hold a model and an adapter."""
    choices: list[tuple[str, ...]] = []
    if (config := folder / MODEL_CONFIG).is_file():
        named = read_json(config).get("transformers_weights")
        choices.append((_inside(config, named),) if named else _MODEL_WEIGHTS)
    if (folder / ADAPTER_CONFIG).is_file():
        choices.append(_ADAPTER_WEIGHTS)
    return choices


def _shards(file: Path) -> list[str]:
    """The files that an index names. Any other file of weights names none."""
    if not file.name.endswith(".index.json"):
        return []
    if not isinstance(weight_map := read_json(file).get("weight_map"), dict):
        raise SetupError(f"in {str(file)!r}, weight_map must be an object; repair it")
    return sorted({_inside(file, name) for name in weight_map.values()})


def _inside(file: Path, name: object) -> str:
    """A file name from a checkpoint's JSON must not lead a bundle out of its folder."""
    if not isinstance(name, str) or name.startswith("/") or ".." in name.split("/"):
        raise SetupError(f"{str(file)!r} names {brief(name)}, which is no file of its folder")
    return name


def fetch(source: str, revision: str = "", model_dir: str = "") -> Path:
    """The folder that holds `source`, downloaded first if it is a hub id."""
    if is_folder(source):
        folder = native_path(os.path.join(model_dir, source))
        if not folder.is_dir():
            raise SetupError(
                f"the folder {source!r} does not exist; stamp with --bundle to move it"
            )
        return folder.absolute()
    return from_hub(source, partial(_download, source, revision))


def fetch_small_files(source: str, revision: str) -> Path:
    """As `fetch`, but the folder may lack the weights."""
    if is_folder(source):
        return fetch(source)
    return from_hub(source, partial(_snapshot, source, revision, []))


def _snapshot(source: str, revision: str, weights: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    wanted = [*_SMALL_FILES, *map(glob.escape, weights)]
    return Path(
        snapshot_download(source, revision=revision, allow_patterns=wanted, ignore_patterns=_UNUSED)
    )


def _download(source: str, revision: str) -> Path:
    """The cache's folder, with the small files and the one set of weights that will be loaded."""

    def complete(names: list[str]) -> bool:
        """Fetch those that the cache lacks. Returns whether the hub had them all."""
        if missing := [name for name in names if not (folder / name).is_file()]:
            _snapshot(source, folder.name, missing)  # the cache names a folder by its commit
        return all((folder / name).is_file() for name in names)

    folder = _snapshot(source, revision or _main_commit(source), [])
    for names in _weight_choices(folder):
        if chosen := next((name for name in names if complete([name])), None):
            complete(_shards(folder / chosen))
    if not files_of(folder):  # also when the hub's listing fails, and the cache has only configs
        raise SetupError(
            f"found no model.safetensors or pytorch_model.bin weights for {source!r}; "
            "check that the hub has them, and the network"
        )
    return folder


def _main_commit(source: str) -> str:
    """The config's own commit, as `build` pins it. A mirror's index may name one that it lacks."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    for name in (MODEL_CONFIG, ADAPTER_CONFIG):
        with suppress(EntryNotFoundError):
            return Path(hf_hub_download(source, name)).parent.name
    return "main"


def from_hub(source: str, download: Callable[[], Path]) -> Path:
    """Try a download twice. The hub's client resumes a file that is cut, but not a listing."""
    with suppress(Exception):
        return download()
    with _hub_errors(source):
        return download()


@contextmanager
def _hub_errors(source: str) -> Iterator[None]:
    """Turn the hub's failures into one line with the remedy."""
    from huggingface_hub import errors

    try:
        yield
    except SetupError:
        raise
    except PermissionError as error:
        problem = (
            f"could not be saved, as this user cannot write {error.filename!r}; change its owner, "
            "or set HF_HOME to another folder"
        )
    except errors.GatedRepoError:
        problem = "is gated; accept its terms on huggingface.co and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        problem = "has no such revision; check --revision"
    except errors.RemoteEntryNotFoundError:
        problem = "has no config file; give a checkpoint in the transformers format"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "is neither a folder nor a hub model; check the name, or set HF_TOKEN if private"
    except errors.LocalEntryNotFoundError as error:
        cause = first_line(error.__cause__ or error)
        problem = (
            f"is not a folder, not cached, and the hub did not give it ({cause}); "
            "check the name, the network and HF_TOKEN"
        )
    except Exception as error:  # the HTTP and Xet clients have errors of their own
        problem = (
            f"could not be downloaded ({first_line(error)}); "
            "check the network, the disk and HF_TOKEN, and try again"
        )
    else:
        return
    raise SetupError(f"{source!r} {problem}") from None


@contextmanager
def ascii_alias(folder: Path) -> Iterator[str]:
    """An ASCII name for a folder, for Rust and C++ libraries that cannot take `native_path`s."""
    if str(folder).isascii():
        yield str(folder)
        return
    with TemporaryDirectory(prefix="triton-lm-") as parent:
        alias = Path(parent, "folder")
        alias.symlink_to(folder.absolute())
        yield str(alias)
