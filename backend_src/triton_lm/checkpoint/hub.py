"""Gives the folder of a checkpoint, and downloads it from the hub if it must. No torch."""

import glob
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub  # which imports its parts only when they are used

from ..api.errors import SetupError, first_line
from .configs import ADAPTER_CONFIG, CONFIG_FILES, MODEL_CONFIG, TEMPLATE_FILE
from .files import (
    HEAD_FILES,
    SMALL_FILES,
    files_of,
    is_folder,
    native_path,
    shards_of,
    weight_choices,
)
from .modules import (
    DENSE_WEIGHTS,
    MODULES,
    OPTIONS,
    TRANSFORMER_CONFIGS,
    has_modules,
    modules_in_subfolders,
    require_transformer_at_top,
)

# Exports for other runtimes. In the hub's patterns, * also matches a slash.
_UNUSED = [
    "consolidated*.json",
    *(f"*/{pattern}" for pattern in SMALL_FILES if pattern != "*.jinja"),
]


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


def download_configs(source: str, revision: str, required: str) -> Path:
    """The cache's folder for a hub model, whose name is the commit. It must have this config."""
    from huggingface_hub.errors import EntryNotFoundError, RemoteEntryNotFoundError

    def folder_with(name: str) -> Path:
        return Path(huggingface_hub.hf_hub_download(source, name, revision=revision or None)).parent

    try:
        folder = folder_with(required)
    except RemoteEntryNotFoundError:
        with suppress(EntryNotFoundError):  # its modules may show the reason
            require_transformer_at_top(folder_with(MODULES))
        raise
    for name in (*CONFIG_FILES, TEMPLATE_FILE, MODULES):
        _download_if_present(source, folder, folder / name)
    if has_modules(folder):
        files = [folder / name for name in (OPTIONS, *TRANSFORMER_CONFIGS)]
        files += [module.config for module in modules_in_subfolders(folder)]
        for file in files:
            _download_if_present(source, folder, file)
    return folder


def _download_if_present(source: str, folder: Path, file: Path) -> None:
    """`folder` is the cache's for one commit, and `file` is in it."""
    from huggingface_hub.errors import EntryNotFoundError

    name = str(file.relative_to(folder))
    listing = _cached_listing(source, folder.name)
    if listing and name not in listing:
        return
    with suppress(EntryNotFoundError):  # absent, or not cached: the load checks it then
        huggingface_hub.hf_hub_download(source, name, revision=folder.name)


def _cached_listing(source: str, commit: str) -> list[str]:
    """The names of a commit's files, or none if no download has listed them. It uses no network."""
    with suppress(Exception):
        return [file.path for file in huggingface_hub.get_cached_repo_tree(source, revision=commit)]
    return []


def _download_modules(source: str, folder: Path) -> None:
    for module in modules_in_subfolders(folder):
        _download_if_present(source, folder, module.config)
        for name in DENSE_WEIGHTS:
            if module.kind == "Dense" and not module.weights:
                _download_if_present(source, folder, module.folder / name)


def cached(source: str, commit: str) -> Path | None:
    """The cache's folder for a hub model, however little it holds. It uses no network."""
    for name in (MODEL_CONFIG, ADAPTER_CONFIG):
        file = huggingface_hub.try_to_load_from_cache(source, name, revision=commit)
        if isinstance(file, str):
            return Path(file).parent
    return None


def _snapshot(source: str, revision: str, weights: list[str]) -> Path:
    from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

    wanted = [*SMALL_FILES, *map(glob.escape, weights)]
    patterns: dict[str, Any] = {"allow_patterns": wanted, "ignore_patterns": _UNUSED}
    folder = cached(source, revision)
    # A commit's files never change, so a cache that has them all needs no network.
    if folder and folder.name == revision and (listing := _cached_listing(source, revision)):
        names = filter_repo_objects(listing, **patterns)
        if all((folder / name).is_file() for name in names):
            return folder
    return Path(huggingface_hub.snapshot_download(source, revision=revision, **patterns))


def _download(source: str, revision: str) -> Path:
    """The cache's folder, with the small files and the one set of weights that will be loaded."""

    def complete(names: list[str]) -> bool:
        """Fetch those that the cache lacks. Returns whether the hub had them all."""
        if missing := [name for name in names if not (folder / name).is_file()]:
            _snapshot(source, folder.name, missing)  # the cache names a folder by its commit
        return all((folder / name).is_file() for name in names)

    folder = _snapshot(source, revision or _main_commit(source), [*HEAD_FILES])
    for names in weight_choices(folder):
        if chosen := next((name for name in names if complete([name])), None):
            complete(shards_of(folder / chosen))
    _download_modules(source, folder)
    if not files_of(folder):  # also when the hub's listing fails, and the cache has only configs
        raise SetupError(
            f"found no model.safetensors or pytorch_model.bin weights for {source!r}; "
            "check that the hub has them, and the network"
        )
    return folder


def _main_commit(source: str) -> str:
    """The config's own commit, as `build` pins it. A mirror's index may name one that it lacks."""
    from huggingface_hub.errors import EntryNotFoundError

    for name in (MODEL_CONFIG, ADAPTER_CONFIG):
        with suppress(EntryNotFoundError):
            return Path(huggingface_hub.hf_hub_download(source, name)).parent.name
    return "main"


def from_hub(source: str, download: Callable[[], Path]) -> Path:
    """Try a download twice, and turn the second failure into one line with the remedy."""
    from huggingface_hub import errors

    with suppress(Exception):  # the hub's client resumes a file that is cut, but not a listing
        return download()
    try:
        return download()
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
    raise SetupError(f"{source!r} {problem}")
