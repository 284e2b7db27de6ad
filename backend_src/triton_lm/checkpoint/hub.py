"""Gives the folder of a checkpoint, and downloads it from the hub if it must. No torch."""

import glob
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from ..api.errors import SetupError, first_line
from .configs import ADAPTER_CONFIG, MODEL_CONFIG
from .files import SMALL_FILES, files_of, is_folder, native_path, shards_of, weight_choices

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


def cached(source: str, commit: str) -> Path | None:
    """The cache's folder for a hub model, however little it holds. It uses no network."""
    from huggingface_hub import try_to_load_from_cache

    for name in (MODEL_CONFIG, ADAPTER_CONFIG):
        if isinstance(file := try_to_load_from_cache(source, name, revision=commit), str):
            return Path(file).parent
    return None


def _snapshot(source: str, revision: str, weights: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    wanted = [*SMALL_FILES, *map(glob.escape, weights)]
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
    for names in weight_choices(folder):
        if chosen := next((name for name in names if complete([name])), None):
            complete(shards_of(folder / chosen))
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
