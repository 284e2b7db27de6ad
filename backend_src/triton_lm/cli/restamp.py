"""Sees to it that stamping over an earlier directory loses nothing of its user's."""

import os
import shutil
from pathlib import Path

from ..api.errors import SetupError
from ..api.settings import Settings
from ..api.stamp import holds_engine
from ..api.tasks import TASKS
from ..api.versions import versions_of
from .config import read_parameters, stamped_parameters
from .contents import stamped_files
from .models import Model
from .versions import forwarders_of, other_versions, require_fit_beside


def require_replaceable(models: list[Model], output: Path, version: int, bundle: bool) -> list[str]:
    """Raise if stamping would lose something. Returns the names of the models that must go."""
    for model in models:
        target = output / model.name
        if not os.path.lexists(target):
            continue
        old = stamped_parameters(target)
        if old is None:
            raise SetupError(
                f"{str(target)!r} was not stamped by triton-lm; move it, or use --name"
            )
        contract = old.get("contract")
        if contract and contract != model.stamp.contract and not _changes_task(model, old):
            raise SetupError(
                f"{str(target)!r} serves {contract} clients and {model.stamp.contract} needs "
                "that name; remove it, or use another --output"
            )
        folder = target / str(version)
        if folder.is_symlink() or (folder.exists() and not (folder / "triton_lm").is_dir()):
            raise SetupError(
                f"{str(folder)!r} was not stamped by triton-lm; move it, or use another --version"
            )
        if other_versions(target, version):
            require_fit_beside(model, target, version)
        if isinstance(model.stamp.source, Settings) and not bundle:
            _require_own_weights(model.stamp.source, target)
    return _stale_forwarders(models, output)


def _changes_task(model: Model, old: dict[str, str]) -> bool:
    """Whether an engine replaces one with another task, and so with another contract."""
    new = model.stamp.source
    old_task = old.get("task", "generate")
    return isinstance(new, Settings) and holds_engine(old) and new.task != old_task


def _require_own_weights(settings: Settings, model_dir: Path) -> None:
    """A version's bundle goes when that version is replaced or removed."""
    stamped = [
        path.resolve()
        for version in versions_of(model_dir)
        for path in stamped_files(model_dir, version)
    ]
    for source, _ in settings.sources:
        if os.path.isabs(source) and any(map(Path(source).resolve().is_relative_to, stamped)):
            raise SetupError(
                f"{source!r} is bundled in a version that can be replaced or removed; add --bundle"
            )


def _stale_forwarders(models: list[Model], output: Path) -> list[str]:
    """Nothing can forward to an engine that stops streaming. Its own -unary model may just go."""
    plain = {model.name: model for model in models if not model.decoupled}
    stale = []
    for folder in forwarders_of(set(plain), output):
        engine = read_parameters(folder)["engine"]
        if folder.name != f"{engine}-unary" or _user_files(folder, versions_of(folder)[-1]):
            pools = plain[engine].stamp.contract in TASKS
            remedy = "use --name" if pools else "drop --no-streaming"
            raise SetupError(f"{str(folder)!r} forwards to {engine}; remove it, or {remedy}")
        if folder.name not in plain:
            stale.append(folder.name)
    return stale


def _user_files(model_dir: Path, version: int) -> list[Path]:
    """The files and folders in a stamped directory that stamping this version did not write."""
    folder = model_dir / str(version)
    present = {*model_dir.iterdir(), *(folder.iterdir() if folder.is_dir() else ())}
    stamped = {folder, model_dir / "config.pbtxt", *stamped_files(model_dir, version)}
    return sorted(present - stamped)


def inherit(old: Path, new: Path, version: int) -> None:
    """Give a new stamp the user's files from what it replaces: a directory, or one version."""
    replaced = old / str(version) if other_versions(old, version) else old
    for path in _user_files(old, version):
        if not path.is_relative_to(replaced):
            continue
        target = new / path.relative_to(old)
        if os.path.lexists(target):
            raise SetupError(f"the new stamp would overwrite {str(path)!r}; move it away")
        if path.is_dir() and not path.is_symlink():
            shutil.copytree(path, target, symlinks=True, copy_function=_link_or_copy)
        else:
            _link_or_copy(path, target)


def _link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)
