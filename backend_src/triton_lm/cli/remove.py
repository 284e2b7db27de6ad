"""`triton-lm remove`: takes one version out of a model and of its forwarding models.

`rm -r` will not do: if Triton 2.51 polls a folder that has lost its model.py, it hangs in that
load and never polls again. So each folder leaves the repository in one step.
"""

from pathlib import Path

from ..api.errors import SetupError
from ..api.versions import versions_of
from .config import choose_version, stamped_parameters
from .repository import locked, scratch_for, swap_in
from .versions import forwarders_of, other_versions


def remove(model_dir: Path, version: int) -> list[Path]:
    """Returns the folders that have gone."""
    model_dir = model_dir.resolve()
    repository = model_dir.parent
    _folders(model_dir, version)  # raises before anything is written
    with scratch_for(repository) as scratch, locked(repository):
        folders = _folders(model_dir, version)
        for folder in folders:
            (scratch / folder.parent).mkdir()
        swap_in(folders, scratch, repository)
    return [repository / folder for folder in folders]


def _folders(model_dir: Path, version: int) -> list[Path]:
    """Within the repository, and the engine's last."""
    if stamped_parameters(model_dir) is None:
        raise SetupError(f"{str(model_dir)!r} is no model that triton-lm stamped")
    choose_version(model_dir, version)  # raises if there is no such version
    if not other_versions(model_dir, version):
        raise SetupError(f"version {version} is the only one in {str(model_dir)!r}; add another")
    # A forwarding model keeps its only version, which then reaches the engine's newest.
    return [
        Path(folder.name, str(version))
        for folder in (*forwarders_of({model_dir.name}, model_dir.parent), model_dir)
        if version in versions_of(folder) and other_versions(folder, version)
    ]
