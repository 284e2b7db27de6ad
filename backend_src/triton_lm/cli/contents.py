"""What one model directory holds: its config, the runtime, and any bundled weights."""

import os
from dataclasses import replace
from pathlib import Path

from ..api.loras import Lora
from ..api.settings import Settings
from ..api.versions import SETTINGS_FILE
from ..checkpoint.files import files_of
from ..checkpoint.hub import fetch
from .config import version_parameters, write_config
from .integrity import require_intact
from .models import Model
from .notes import note
from .runtime import copy_file, write_runtime

# These are in a version's folder.
_STAMPED = ("model.py", "triton_lm", "__pycache__", SETTINGS_FILE)
_BUNDLED = {  # by setting
    "checkpoint": "checkpoint",
    "adapter": "adapter",
    "draft_model": "draft",
    "chat_template": "chat_template.jinja",
}
_BUNDLED_LORAS = "loras"  # with a folder for each


def write(model: Model, model_dir: Path, version: int, bundle: bool) -> None:
    """A whole directory, with this one version."""
    write_runtime(model_dir / str(version))
    settings = model.stamp.source
    if isinstance(settings, Settings) and settings.chat_template:
        template = f"./{version}/{_BUNDLED['chat_template']}"
        copy_file(Path(settings.chat_template), model_dir / template)
        settings = replace(settings, chat_template=template)
    if bundle and isinstance(settings, Settings):
        settings = _bundle(settings, model_dir, version)
        require_intact(settings, model_dir)  # a source may have been changing as it was copied
    stamp = replace(model.stamp, source=settings)
    (model_dir / "config.pbtxt").write_text(write_config(stamp, model.decoupled), "utf-8")


def _bundle(settings: Settings, model_dir: Path, version: int) -> Settings:
    """Copy all the weights into the model directory. Returns the settings that read the copies."""

    if settings.lora_folder:
        note(f"--bundle leaves out {settings.lora_folder!r}, which is read while the model serves")

    def copy(source: str, revision: str, name: str) -> str:
        if not source:
            return ""
        target = f"./{version}/{name}"
        folder = fetch(source, revision)
        for file in files_of(folder):
            path = model_dir / target / file.relative_to(folder)
            copy_file(file, path)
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


def stamped_files(model_dir: Path, version: int) -> list[Path]:
    """What a build has put in a version's folder, as opposed to its user."""
    parameters = version_parameters(model_dir, version)
    names = [name for key, name in _BUNDLED.items() if parameters.get(key) == f"./{version}/{name}"]
    if any(value.startswith(f"./{version}/{_BUNDLED_LORAS}/") for value in parameters.values()):
        names.append(_BUNDLED_LORAS)
    return [model_dir / str(version) / name for name in (*_STAMPED, *names)]
