"""Writes model directories: all of them or none."""

from collections.abc import Callable
from pathlib import Path

from ..api.errors import SetupError
from ..api.settings import Settings
from .config import changes
from .contents import write
from .integrity import require_intact
from .models import Model
from .notes import note
from .pins import download_weights
from .repository import locked, scratch_for, swap_in
from .restamp import inherit, require_replaceable
from .upgrade import stage_upgrades
from .versions import (
    forwarders_of,
    only_version,
    other_forwarders,
    other_versions,
    remarks_beside,
    stage_beside,
)


def stamp(
    models: list[Model],
    output: Path,
    bundle: bool = False,
    check: Callable[[Path], None] | None = None,
    version: int | None = None,
) -> list[Model]:
    """Returns the models that it wrote. `check` sees each engine's directory beforehand."""
    if version is not None:
        models = models + other_forwarders(models, output)
    number = version or only_version(models, output)
    require_replaceable(models, output, number, bundle)  # before the slow part
    for model in models:  # first, because unwinding from a download waits for its end
        if (bundle or check) and isinstance(model.stamp.source, Settings):
            download_weights(model.stamp.source)
            require_intact(model.stamp.source)  # now with what was downloaded
    with scratch_for(output) as scratch:
        for model in models:
            write(model, scratch / model.name, number, bundle)
            if check and isinstance(model.stamp.source, Settings):
                check(scratch / model.name)
        with locked(output):  # which may have changed since
            if version is None and only_version(models, output) != number:
                raise SetupError("the model's versions changed during this build; run it again")
            stale = require_replaceable(models, output, number, bundle)
            remarks = _install(models, stale, number, scratch, output)
    for remark in remarks:
        note(remark)
    return models


def _install(
    models: list[Model], stale: list[str], version: int, scratch: Path, output: Path
) -> list[str]:
    """Move the models from `scratch` into the repository. Returns remarks for the user."""
    paths: list[Path] = []
    remarks: list[str] = []
    for model in models:
        old = output / model.name
        new = scratch / model.name
        if old.exists():
            inherit(old, new, version)
        if other_versions(old, version):
            remarks += remarks_beside(model, old, new, version)
            paths += stage_beside(model, old, new, version)
            continue
        changed = ", ".join(changes(old, new, version)) if old.exists() else ""
        if changed:
            remarks.append(f"stamping replaced these in {str(old / 'config.pbtxt')!r}: {changed}")
        paths.append(Path(model.name))
    # The forwarding models of an earlier --clients need the runtime that their engine gets.
    names = {*stale, *(model.name for model in models)}
    others = [folder for folder in forwarders_of(names, output) if folder.name not in names]
    upgraded, upgrade_remarks = stage_upgrades(others, scratch)
    swap_in([*paths, *upgraded, *map(Path, stale)], scratch, output)
    return remarks + upgrade_remarks
