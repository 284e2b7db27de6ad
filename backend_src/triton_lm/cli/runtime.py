"""The runtime that each version of a stamp carries: model.py, and a copy of this package.

A runtime records its own digest, which shows whether it is today's and whether it was edited.
"""

import hashlib
import os
import shutil
from pathlib import Path

from ..api.errors import SetupError
from ..api.versions import versions_of

DIGEST_FILE = "triton_lm/DIGEST"
_UNRECORDED = ("932e8378aef77469", "ce348348fcbd62b8")  # releases 14ce080 and dea3ff3 wrote none
_PACKAGE = Path(__file__).parent.parent
_NOT_RUNTIME = ("llm", "cli", "batch", "gateway", "DIGEST")  # at the package's top level

Files = dict[str, Path]  # by their paths in a version's folder


def has_runtime(model_dir: Path) -> bool:
    return any((model_dir / f"{version}/triton_lm").is_dir() for version in versions_of(model_dir))


def outdated_versions(model_dir: Path) -> list[int]:
    """The versions that have a runtime, but not today's."""
    today = _digest(_todays_files())
    folders = [model_dir / str(version) for version in versions_of(model_dir)]
    stamped = [folder for folder in folders if (folder / "triton_lm").is_dir()]
    return [int(folder.name) for folder in stamped if _recorded_digest(folder) != today]


def is_first_runtime(folder: Path) -> bool:
    """That of release 0.1, which takes every folder for version 1."""
    return (folder / "triton_lm").is_dir() and not (folder / DIGEST_FILE).exists()


def write_runtime(folder: Path) -> None:
    files = _todays_files()
    for name, source in files.items():
        copy_file(source, folder / name)
    (folder / DIGEST_FILE).write_text(f"{_digest(files)}\n")
    # Python caches model.py before running it. A file in its way keeps the folder unchanged.
    (folder / "__pycache__").touch()


def save_if_edited(folder: Path, target: Path) -> str:
    """Copy a runtime that its user has edited to a new folder in `target`, and return its name."""
    files = _files(folder / "model.py", folder / "triton_lm")
    digest = _digest(files)
    if digest in (_recorded_digest(folder), *_UNRECORDED):
        return ""
    saved = f"edited-runtime-{digest[:8]}"
    for name, source in files.items():
        copy_file(source, target / saved / name)
    return saved


def copy_file(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    size = os.path.getsize(source)
    copied = os.path.getsize(target)
    if copied != size:
        raise SetupError(
            f"the copy of {str(source)!r} has {copied} of its {size} bytes; check that the disk "
            "has room, and that nothing is writing to the file"
        )


def _todays_files() -> Files:
    return _files(Path(__file__).with_name("model.py.template"), _PACKAGE)


def _files(entry_point: Path, package: Path) -> Files:
    files = {"model.py": entry_point}
    for path in package.rglob("*"):
        relative = path.relative_to(package)
        if relative.parts[0] not in _NOT_RUNTIME and "__pycache__" not in relative.parts:
            files[f"triton_lm/{relative}"] = path
    return {name: path for name, path in files.items() if path.is_file()}


def _digest(files: Files) -> str:
    digest = hashlib.sha256()
    for name, path in sorted(files.items()):
        digest.update(os.fsencode(name) + b"\0" + path.read_bytes() + b"\0")
    return digest.hexdigest()[:16]


def _recorded_digest(folder: Path) -> str:
    file = folder / DIGEST_FILE
    return file.read_text("latin-1").strip() if file.is_file() else ""
