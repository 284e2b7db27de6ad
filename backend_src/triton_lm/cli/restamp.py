"""Sees to it that stamping over an earlier directory loses nothing of its user's."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from ..api.errors import SetupError
from ..api.settings import Settings
from .config import changes, stamped_parameters
from .contents import stamped_files
from .models import Model


def require_replaceable(models: list[Model], output: Path, bundle: bool) -> list[str]:
    """Raise if stamping would lose something. Returns the names of the models that must go."""
    for model in models:
        target = output / model.name
        if not os.path.lexists(target):
            continue
        if (old := stamped_parameters(target)) is None:
            raise SetupError(
                f"{str(target)!r} was not stamped by triton-lm; move it, or use --name"
            )
        if (contract := old.get("contract", "native")) != model.stamp.contract:
            raise SetupError(
                f"{str(target)!r} serves {contract} clients and {model.stamp.contract} needs "
                "that name; remove it, or use another --output"
            )
        for path in _user_files(target):
            if path.parent == target and path.name.isdecimal() and path.is_dir():
                raise SetupError(
                    f"{str(path)!r} is a version that build did not write, and Triton could serve "
                    "it instead of the new stamp; move it away, or use another --name"
                )
        if isinstance(settings := model.stamp.source, Settings) and not bundle:
            stamped = [path.resolve() for path in stamped_files(target)]
            for source in (each for each, _ in settings.sources if os.path.isabs(each)):
                if any(map(Path(source).resolve().is_relative_to, stamped)):
                    raise SetupError(
                        f"{source!r} is bundled in the model that this would replace; add --bundle"
                    )
    return _stale_forwarders(models, output)


def _stale_forwarders(models: list[Model], output: Path) -> list[str]:
    """Nothing can forward to an engine that stops streaming. Its own -unary model may just go."""
    plain, stale = {model.name for model in models if not model.decoupled}, []
    for folder in sorted(config.parent for config in output.glob("*/config.pbtxt")):
        engine = None
        with suppress(SetupError):  # another model's broken config is no reason to stop
            engine = (stamped_parameters(folder) or {}).get("engine")
        if engine not in plain:
            continue
        if folder.name != f"{engine}-unary" or _user_files(folder):
            raise SetupError(
                f"{str(folder)!r} forwards to {engine}; remove it, or drop --no-streaming"
            )
        if folder.name not in plain:
            stale.append(folder.name)
    return stale


def _user_files(folder: Path) -> list[Path]:
    """The files and folders that someone has added to a stamped directory."""
    present = {*folder.iterdir(), *(folder / "1").iterdir()}
    return sorted(present - {folder / "1", *stamped_files(folder)})


def inherit(old: Path, new: Path) -> str:
    """Give a new directory the user's files from the old one. Returns a note of what it lacks."""
    if not old.exists():
        return ""
    for path in _user_files(old):
        if os.path.lexists(target := new / path.relative_to(old)):
            raise SetupError(f"the new stamp would overwrite {str(path)!r}; move it away")
        if path.is_dir() and not path.is_symlink():
            shutil.copytree(path, target, symlinks=True, copy_function=_link_or_copy)
        else:
            _link_or_copy(path, target)
    changed = ", ".join(changes(old, new))
    return changed and f"stamping replaced these in {str(old / 'config.pbtxt')!r}: {changed}"


def _link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)
