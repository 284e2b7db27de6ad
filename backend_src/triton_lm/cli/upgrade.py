"""`triton-lm upgrade`: puts today's runtime into stamps, and leaves the rest of them in place."""

from pathlib import Path

from ..api.errors import SetupError
from ..api.generation_config import usable_config
from ..api.settings import Settings
from ..api.versions import stamp_of
from ..checkpoint.configs import generation_settings, read_configs
from ..checkpoint.files import is_folder
from ..checkpoint.hub import cached
from .config import (
    append_to_config,
    missing_lines,
    parameter_line,
    read_parameters,
    require_readable_by_triton,
    stamped_parameters,
)
from .notes import note
from .repository import locked, scratch_for, swap_in
from .runtime import has_runtime, outdated_versions, save_if_edited, write_runtime


def upgrade(repository: Path) -> list[str]:
    """Returns what it did."""
    stamps = _stamps_in(repository)
    if not any(outdated_versions(stamp) or missing_lines(stamp) for stamp in stamps):
        return [f"every stamp in {repository} is up to date"]
    with scratch_for(repository) as scratch, locked(repository):
        paths, remarks = stage_upgrades(stamps, scratch)
        swap_in(paths, scratch, repository)
    return remarks


def stage_upgrades(stamps: list[Path], scratch: Path) -> tuple[list[Path], list[str]]:
    """Returns the paths to swap in, and remarks for the user.

    A version's triton_lm/ marks it as upgraded and so comes last, in case the process is killed.
    """
    staged: list[Path] = []
    remarks: list[str] = []
    for model_dir in stamps:
        require_readable_by_triton(model_dir)
        new_dir = scratch / model_dir.name
        lines = missing_lines(model_dir)
        if lines:
            staged.append(append_to_config(model_dir, new_dir, lines))
            remarks.append(f"appended what it lacked to {model_dir / 'config.pbtxt'}")
        parameters = read_parameters(new_dir if lines else model_dir)
        for version in outdated_versions(model_dir):
            old = model_dir / str(version)
            new = new_dir / str(version)
            try:
                _require_loadable(model_dir, stamp_of(old, parameters).source)
            except (SetupError, ValueError) as error:  # the second is for a malformed hub id
                raise SetupError(f"{str(old)!r} would not load once upgraded: {error}") from None
            remarks.append(f"upgraded {old}")
            if saved := save_if_edited(old, new):
                staged.append(new / saved)
                remarks.append(f"its runtime had edits, which no longer apply; see {old / saved}")
            write_runtime(new)
            staged += [new / "model.py", new / "triton_lm"]
    return [path.relative_to(scratch) for path in staged], remarks


def _stamps_in(repository: Path) -> list[Path]:
    if not repository.is_dir():
        raise SetupError(f"{str(repository)!r} is not a folder; give a model repository")
    if has_runtime(repository):
        raise SetupError(f"{str(repository)!r} is one model; give the repository that holds it")
    folders = sorted(repository.iterdir())
    for link in filter(Path.is_symlink, folders):
        if outdated_versions(link):
            note(f"{str(link)!r} is a link; upgrade the repository that it leads to")
    stamps = [folder for folder in folders if stamped_parameters(folder)]
    if not stamps:
        raise SetupError(f"{str(repository)!r} holds no model that triton-lm stamped")
    return stamps


def _require_loadable(model_dir: Path, settings: Settings | str) -> None:
    """Make the load's checks that earlier releases lacked, on the files that this machine has."""
    if isinstance(settings, str):  # a forwarding model
        return
    for path in (settings.chat_template, *(source for source, _ in settings.sources)):
        if path.startswith("./") and not (model_dir / path).exists():
            raise SetupError(f"it reads {path}, which is missing; copy it there")
    if settings.task != "generate":
        return
    source = settings.checkpoint
    folder = model_dir / source if is_folder(source) else cached(source, settings.revision)
    config = generation_settings(read_configs(folder)) if folder else {}
    try:
        usable_config(config, settings.drop_generation_settings)
    except SetupError as error:
        names = str(error).split()[-1]  # it ends with the value for --drop-generation-settings
        line = parameter_line("drop_generation_settings", names)
        raise SetupError(f"{error}, or end config.pbtxt with the line {line}") from None
