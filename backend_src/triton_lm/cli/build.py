"""Writes model directories: all of them or none."""

import os
import re
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..api.errors import SetupError, suggest
from ..api.loras import Lora
from ..api.settings import Settings
from ..api.stamp import Stamp
from ..contracts import FAMILIES
from ..model.files import fetch, files_of
from .config import changes, stamped_parameters, write_config
from .pins import download_weights
from .repository import locked, scratch_for, swap_in
from .signals import stopping_on_signals

_PACKAGE = Path(__file__).parent.parent
_NOT_RUNTIME = ("cli", "gateway")  # the package's top-level folders that a stamp does not need
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
_STAMPED = ("config.pbtxt", "1/model.py", "1/triton_lm", "1/__pycache__")
_BUNDLED = {  # by setting
    "checkpoint": "./1/checkpoint",
    "adapter": "./1/adapter",
    "draft_model": "./1/draft",
    "chat_template": "./1/chat_template.jinja",
}
_BUNDLED_LORAS = "./1/loras"  # with a folder for each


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
        if any(lora.name == name for lora in settings.lora):
            raise SetupError(f"{name!r} names both the model and one of its LoRAs; rename one")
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
    try:
        _require_replaceable(models, output, bundle)  # before the slow part
        for model in models:  # first, because unwinding from a download waits for its end
            if (bundle or check) and isinstance(model.stamp.source, Settings):
                download_weights(model.stamp.source)
        with stopping_on_signals(), scratch_for(output) as scratch:
            for model in models:
                _write(model, scratch / model.name, bundle)
                if check and isinstance(model.stamp.source, Settings):
                    check(scratch / model.name)
            with locked(output):
                stale = _require_replaceable(models, output, bundle)  # it may have changed since
                notes = [_inherit(output / model.name, scratch / model.name) for model in models]
                swap_in([model.name for model in models] + stale, scratch, output)
    except OSError as error:
        raise SetupError(f"cannot write to {str(output)!r} ({error}); check --output") from None
    for note in filter(None, notes):
        print(f"triton-lm: {note}", file=sys.stderr)


def _require_replaceable(models: list[Model], output: Path, bundle: bool) -> list[str]:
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
            stamped = [path.resolve() for path in _stamped_files(target)]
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


def _stamped_files(folder: Path) -> list[Path]:
    parameters = stamped_parameters(folder) or {}
    bundled = [path for setting, path in _BUNDLED.items() if parameters.get(setting) == path]
    if any(value.startswith(f"{_BUNDLED_LORAS}/") for value in parameters.values()):
        bundled.append(_BUNDLED_LORAS)
    return [folder / path for path in (*_STAMPED, *bundled)]


def _user_files(folder: Path) -> list[Path]:
    """The files and folders that someone has added to a stamped directory."""
    present = {*folder.iterdir(), *(folder / "1").iterdir()}
    return sorted(present - {folder / "1", *_stamped_files(folder)})


def _inherit(old: Path, new: Path) -> str:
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


def _write(model: Model, folder: Path, bundle: bool) -> None:
    def unneeded(parent: str, names: list[str]) -> list[str]:
        return ["__pycache__", *(_NOT_RUNTIME if Path(parent) == _PACKAGE else ())]

    version = folder / "1"
    shutil.copytree(_PACKAGE, version / "triton_lm", ignore=unneeded, copy_function=shutil.copyfile)
    shutil.copyfile(_PACKAGE / "cli/model.py.template", version / "model.py")
    # Python caches model.py before running it. A file in its way keeps the folder unchanged.
    (version / "__pycache__").touch()
    stamp, settings = model.stamp, model.stamp.source
    if isinstance(settings, Settings) and settings.chat_template:
        shutil.copyfile(settings.chat_template, folder / _BUNDLED["chat_template"])
        settings = replace(settings, chat_template=_BUNDLED["chat_template"])
    if bundle and isinstance(settings, Settings):
        settings = _bundle(settings, folder)
    stamp = replace(stamp, source=settings)
    (folder / "config.pbtxt").write_text(write_config(stamp, model.decoupled), "utf-8")


def _bundle(settings: Settings, model_dir: Path) -> Settings:
    """Copy all the weights into the model directory. Returns the settings that read the copies."""

    def copy(source: str, revision: str, target: str) -> str:
        if not source:
            return ""
        folder = fetch(source, revision)
        for file in files_of(folder):
            path = model_dir / target / file.relative_to(folder)
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, path)
        return target

    return replace(
        settings,
        checkpoint=copy(settings.checkpoint, settings.revision, _BUNDLED["checkpoint"]),
        adapter=copy(settings.adapter, settings.adapter_revision, _BUNDLED["adapter"]),
        draft_model=copy(settings.draft_model, settings.draft_revision, _BUNDLED["draft_model"]),
        lora=tuple(
            Lora(name, copy(source, revision, f"{_BUNDLED_LORAS}/{name}"))
            for name, source, revision in settings.lora
        ),
    )
