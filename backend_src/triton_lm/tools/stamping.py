"""Writes model directories: all of them or none."""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from ..checkpoint import fetch, files_of
from ..contracts import FAMILIES
from ..errors import SetupError, suggest
from ..settings import Settings
from ..stamp import Stamp
from .config import stamped_parameters, write_config

_PACKAGE = Path(__file__).parent.parent
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")


class Model(NamedTuple):
    name: str
    stamp: Stamp
    decoupled: bool


def default_name(checkpoint: str) -> str:
    last = os.path.basename(os.path.abspath(checkpoint)).lower()
    return re.sub(r"[^a-z0-9._-]+", "-", last).strip("-._")


def plan_models(
    engines: list[tuple[str, Settings]], clients: list[str], streaming: bool
) -> list[Model]:
    """The directories for these named checkpoints."""
    if clients and (len(engines) > 1 or not streaming):
        raise SetupError(
            "--clients forwards to one streaming model; give one checkpoint, without --no-streaming"
        )
    planned: list[tuple[str, Model]] = []  # with who wants each
    for name, settings in engines:
        if not _NAME.fullmatch(name):
            raise SetupError(
                f"{name!r} cannot name a model; give --name up to 128 letters, digits, dots, "
                "dashes and underscores, starting with a letter or digit"
            )
        owner = repr(settings.checkpoint)
        planned.append((owner, Model(name, Stamp("native", settings), streaming)))
        if streaming:
            planned.append((owner, Model(f"{name}-unary", Stamp("native", name), False)))
    for family in dict.fromkeys(clients):
        if family not in FAMILIES:
            raise SetupError(f"--clients has no family {family!r}; {suggest(family, FAMILIES)}")
        for name, contract, decoupled in FAMILIES[family]:
            planned.append((family, Model(name, Stamp(contract, engines[0][0]), decoupled)))
    owners: dict[str, str] = {}
    for owner, model in planned:
        if model.name in owners:
            raise SetupError(
                f"{owners[model.name]} and {owner} both need the model name {model.name!r}; "
                "stamp them separately, with --name or another --output"
            )
        owners[model.name] = owner
    return [model for _, model in planned]


def stamp(
    models: list[Model],
    output: Path,
    bundle: bool = False,
    check: Callable[[Path], None] | None = None,
) -> None:
    """`check` sees each engine's directory before anything in `output` changes."""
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
    names = [model.name for model in models] + _stale_forwarders(models, output)
    try:
        with _scratch_in(output) as scratch:
            for model in models:
                _write(model, scratch / "new" / model.name, bundle)
                if check and isinstance(model.stamp.source, Settings):
                    check(scratch / "new" / model.name)
            _swap(names, scratch, output)
    except OSError as error:
        raise SetupError(f"cannot write to {str(output)!r} ({error}); check --output") from None


def _stale_forwarders(models: list[Model], output: Path) -> list[str]:
    """Nothing can forward to an engine that stops streaming. Its own -unary model may just go."""
    plain, stale = {model.name for model in models if not model.decoupled}, []
    for folder in sorted(config.parent for config in output.glob("*/config.pbtxt")):
        if (engine := (stamped_parameters(folder) or {}).get("engine")) not in plain:
            continue
        if folder.name != f"{engine}-unary":
            raise SetupError(
                f"{str(folder)!r} forwards to {engine}; remove it, or drop --no-streaming"
            )
        if folder.name not in plain:
            stale.append(folder.name)
    return stale


@contextmanager
def _scratch_in(output: Path) -> Iterator[Path]:
    """On the output's file system, so that moving in is a rename. Failure leaves no new folder."""
    created = [folder for folder in (output, *output.parents) if not folder.exists()]
    try:
        output.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".stamping-", dir=output) as scratch:
            yield Path(scratch)
    except BaseException:
        for folder in created:
            with suppress(OSError):
                folder.rmdir()
        raise


def _write(model: Model, folder: Path, bundle: bool) -> None:
    version = folder / "1"
    unneeded = shutil.ignore_patterns("__pycache__", "tools", "gateway")
    shutil.copytree(_PACKAGE, version / "triton_lm", ignore=unneeded, copy_function=shutil.copyfile)
    shutil.copyfile(_PACKAGE / "tools/model.py.template", version / "model.py")
    # Python caches model.py before running it. A file in its way keeps the folder unchanged.
    (version / "__pycache__").touch()
    stamp, settings = model.stamp, model.stamp.source
    if bundle and isinstance(settings, Settings):
        _copy(settings.checkpoint, settings.revision, version / "checkpoint")
        settings = replace(settings, checkpoint="./1/checkpoint")
        if settings.adapter:
            _copy(settings.adapter, settings.adapter_revision, version / "adapter")
            settings = replace(settings, adapter="./1/adapter")
        stamp = replace(stamp, source=settings)
    (folder / "config.pbtxt").write_text(write_config(stamp, model.decoupled), "utf-8")


def _copy(source: str, revision: str, target: Path) -> None:
    target.mkdir()
    for file in files_of(fetch(source, revision)):
        shutil.copyfile(file, target / file.name)


def _swap(names: list[str], scratch: Path, output: Path) -> None:
    (scratch / "old").mkdir()
    with ExitStack() as undo:
        for name in names:
            moves = (
                (output / name, scratch / "old" / name),
                (scratch / "new" / name, output / name),
            )
            for source, target in moves:
                if source.exists():
                    source.rename(target)
                    undo.callback(target.rename, source)
        undo.pop_all()
