"""Finds a checkpoint's files, on disk or on the hub. No torch."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from .errors import SetupError, first_line

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.tiktoken", "*.py"]
_WEIGHT_FORMATS = (["*.safetensors"], ["pytorch_model*.bin", "adapter_model.bin"])  # best first
_UNUSED = ["*/*", "consolidated*"]  # exports for other runtimes


def is_folder(source: str) -> bool:
    """In settings, a folder is absolute or starts with ./ and anything else is a hub id."""
    return source.startswith(("/", "./"))


def native_path(path: str) -> Path:
    """A path that opens under any file-system encoding. Triton's stub has an ASCII one."""
    return Path(os.fsdecode(path.encode("utf-8", "surrogateescape")))


def files_of(folder: Path) -> list[Path]:
    """The files that loading needs, or none if the folder has no weights."""

    def matching(patterns: list[str]) -> list[Path]:
        found = sorted(file for pattern in patterns for file in folder.glob(pattern))
        return [file for file in found if not file.name.startswith("consolidated")]

    for patterns in _WEIGHT_FORMATS:
        if weights := matching(patterns):
            return matching(_SMALL_FILES) + weights
    return []


def fetch(source: str, revision: str = "", model_dir: str = "") -> Path:
    """The folder that holds `source`, downloaded first if it is a hub id."""
    if is_folder(source):
        folder = native_path(os.path.join(model_dir, source))
        if not folder.is_dir():
            raise SetupError(
                f"the folder {source!r} does not exist; stamp with --bundle to move it"
            )
        return folder.absolute()

    from huggingface_hub import snapshot_download

    for patterns in _WEIGHT_FORMATS:
        with hub_errors(source):
            snapshot = snapshot_download(
                source,
                revision=revision or None,
                allow_patterns=_SMALL_FILES + patterns,
                ignore_patterns=_UNUSED,
            )
        if files_of(Path(snapshot)):
            return Path(snapshot)
    raise SetupError(f"found no safetensors or pytorch_model.bin weights for {source!r}")


@contextmanager
def hub_errors(source: str) -> Iterator[None]:
    """Turn the hub's failures into one line with the remedy."""
    from huggingface_hub import errors

    try:
        yield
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
    except OSError as error:
        problem = f"could not be downloaded ({first_line(error)}); check the network and HF_TOKEN"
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
