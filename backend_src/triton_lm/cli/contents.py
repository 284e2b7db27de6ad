"""What one model directory holds: its config, the runtime, and any bundled weights."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

from ..api.errors import SetupError
from ..api.loras import Lora
from ..api.settings import Settings
from ..model.files import files_of
from ..model.hub import fetch
from .config import stamped_parameters, write_config
from .integrity import require_intact
from .models import Model

_PACKAGE = Path(__file__).parent.parent
_NOT_RUNTIME = ("cli", "gateway")  # the package's top-level folders that a stamp does not need
_STAMPED = ("config.pbtxt", "1/model.py", "1/triton_lm", "1/__pycache__")
_BUNDLED = {  # by setting
    "checkpoint": "./1/checkpoint",
    "adapter": "./1/adapter",
    "draft_model": "./1/draft",
    "chat_template": "./1/chat_template.jinja",
}
_BUNDLED_LORAS = "./1/loras"  # with a folder for each


def write(model: Model, folder: Path, bundle: bool) -> None:
    def unneeded(parent: str, names: list[str]) -> list[str]:
        return ["__pycache__", *(_NOT_RUNTIME if Path(parent) == _PACKAGE else ())]

    version = folder / "1"
    shutil.copytree(_PACKAGE, version / "triton_lm", ignore=unneeded, copy_function=_copy)
    _copy(_PACKAGE / "cli/model.py.template", version / "model.py")
    # Python caches model.py before running it. A file in its way keeps the folder unchanged.
    (version / "__pycache__").touch()
    stamp, settings = model.stamp, model.stamp.source
    if isinstance(settings, Settings) and settings.chat_template:
        _copy(settings.chat_template, folder / _BUNDLED["chat_template"])
        settings = replace(settings, chat_template=_BUNDLED["chat_template"])
    if bundle and isinstance(settings, Settings):
        settings = _bundle(settings, folder)
        require_intact(settings, folder)  # a source may have been changing as it was copied
    stamp = replace(stamp, source=settings)
    (folder / "config.pbtxt").write_text(write_config(stamp, model.decoupled), "utf-8")


def _copy(source: str | Path, target: str | Path) -> None:
    shutil.copyfile(source, target)
    size, copied = os.path.getsize(source), os.path.getsize(target)
    if copied != size:
        raise SetupError(
            f"the copy of {str(source)!r} has {copied} of its {size} bytes; check that the disk "
            "has room, and that nothing is writing to the file"
        )


def _bundle(settings: Settings, model_dir: Path) -> Settings:
    """Copy all the weights into the model directory. Returns the settings that read the copies."""

    def copy(source: str, revision: str, target: str) -> str:
        if not source:
            return ""
        folder = fetch(source, revision)
        for file in files_of(folder):
            path = model_dir / target / file.relative_to(folder)
            path.parent.mkdir(parents=True, exist_ok=True)
            _copy(file, path)
            with path.open("rb") as written:
                os.fsync(written.fileno())  # some file systems report a full disk only now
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


def stamped_files(folder: Path) -> list[Path]:
    """What `write` has put in this directory, as opposed to its user."""
    parameters = stamped_parameters(folder) or {}
    bundled = [path for setting, path in _BUNDLED.items() if parameters.get(setting) == path]
    if any(value.startswith(f"{_BUNDLED_LORAS}/") for value in parameters.values()):
        bundled.append(_BUNDLED_LORAS)
    return [folder / path for path in (*_STAMPED, *bundled)]
