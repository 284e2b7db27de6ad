"""Stamps one version of a model, and leaves its other versions as they are.

Triton reloads a version if any file in its folder is as much as linked. So the new version's
folder goes into the served directory, where a single version's whole directory is exchanged.
"""

from contextlib import suppress
from pathlib import Path

from ..api.errors import SetupError
from ..api.settings import Settings
from ..api.stamp import Stamp
from ..api.versions import SETTINGS_FILE, versions_of, write_settings
from ..contracts import CONTRACTS
from .config import (
    append_to_config,
    changed_parameters,
    is_served,
    read_config,
    read_parameters,
    stamped_parameters,
    version_parameters,
)
from .models import Model
from .runtime import is_first_runtime

_ALL_VERSIONS = [
    "# Every version stays loaded, and a request that names none gets the newest.",
    f"# A version's own {SETTINGS_FILE}, if it has one, replaces the parameters above.",
    "# An edit to those parameters counts for every version that was stamped before it.",
    "version_policy { all {} }",
]


def other_versions(model_dir: Path, version: int) -> list[int]:
    return [other for other in versions_of(model_dir) if other != version]


def only_version(models: list[Model], output: Path) -> int:
    """The version that a build without --version writes. It never guesses among several."""
    folders = [output / model.name for model in models]
    found = {folder: versions_of(folder) for folder in folders if stamped_parameters(folder)}
    versions = sorted({version for listed in found.values() for version in listed})
    if len(versions) > 1:
        holders = [repr(str(folder)) for folder in found]
        raise SetupError(
            f"there are versions {', '.join(map(str, versions))} in {' and '.join(holders)}; "
            f"give --version {versions[-1] + 1} to add one, or its number to replace one"
        )
    return versions[0] if versions else 1


def forwarders_of(engines: set[str], repository: Path) -> list[Path]:
    found = []
    for folder in sorted(config.parent for config in repository.glob("*/config.pbtxt")):
        with suppress(SetupError):  # another model's broken config is no reason to stop
            if (stamped_parameters(folder) or {}).get("engine") in engines:
                found.append(folder)
    return found


def other_forwarders(models: list[Model], output: Path) -> list[Model]:
    """The forwarding models of these engines that an earlier build's --clients added."""
    names = {model.name for model in models}
    streaming = {model.name for model in models if model.decoupled}
    found = []
    for folder in forwarders_of(streaming, output):
        stamp = Stamp.from_parameters(read_parameters(folder))
        if folder.name not in names and stamp.contract in CONTRACTS:
            decoupled = read_config(folder).model_transaction_policy.decoupled
            found.append(Model(folder.name, stamp, decoupled))
    return found


def require_fit_beside(model: Model, model_dir: Path, version: int) -> None:
    """Raise unless the version can share a config.pbtxt, and a server, with the others."""
    if any(
        is_first_runtime(model_dir / str(other)) for other in other_versions(model_dir, version)
    ):
        raise SetupError(
            f"{str(model_dir)!r} has a version that release 0.1 stamped; "
            f"run triton-lm upgrade {model_dir.parent} first"
        )
    source = model.stamp.source
    engine = read_parameters(model_dir).get("engine")
    if engine != (None if isinstance(source, Settings) else source):
        role = f"forward to {engine}" if engine else "hold an engine"
        raise SetupError(f"the other versions of {str(model_dir)!r} {role}; remove it first")
    task = read_parameters(model_dir).get("task", "generate")
    if isinstance(source, Settings) and source.task != task:
        raise SetupError(
            f"all versions of {str(model_dir)!r} share its tensors, which are for the task {task} "
            f"and not {source.task}; use --name, or --task {task}"
        )
    if read_config(model_dir).model_transaction_policy.decoupled != model.decoupled:
        remedy = "add" if model.decoupled else "drop"
        raise SetupError(
            f"all versions of {str(model_dir)!r} must stream, or none; {remedy} --no-streaming"
        )
    if isinstance(source, Settings) and source.rank_address:
        for other in other_versions(model_dir, version):
            if version_parameters(model_dir, other).get("rank_address") == source.rank_address:
                raise SetupError(
                    f"version {other} listens on {source.rank_address}; "
                    "give --rank-address another port"
                )


def require_own_bundles(model_dir: Path) -> None:
    """Raise for a copied version whose runtime, of an earlier release, reads the original."""
    for version in other_versions(model_dir, 1):
        folder = model_dir / str(version)
        if not is_first_runtime(folder):
            continue
        for path in read_parameters(model_dir).values():
            if path.startswith("./1/") and (folder / path.removeprefix("./1/")).exists():
                raise SetupError(
                    f"{str(folder)!r} has the runtime of an earlier release, which would read "
                    f"{path}; run triton-lm upgrade {model_dir.parent}"
                )


def stage_beside(model: Model, old: Path, new: Path, version: int) -> list[Path]:
    """Turn `new`, a whole stamp of one version, into changes to `old`. Returns them in order."""
    if isinstance(model.stamp.source, Settings):
        write_settings(new / str(version), read_parameters(new), read_parameters(old))
    folder = Path(model.name, str(version))
    if read_config(old).HasField("version_policy"):
        return [folder]
    append_to_config(old, new, _ALL_VERSIONS)
    # The config first: under its default policy, Triton would unload the older versions.
    return [Path(model.name, "config.pbtxt"), folder]


def remarks_beside(model: Model, old: Path, new: Path, version: int) -> list[str]:
    """What its user may not expect of the version that `new` holds, before it is staged."""
    remarks = []
    versions = versions_of(old)
    previous = version if version in versions else versions[-1]
    before = version_parameters(old, previous)
    ours = {name: value for name, value in before.items() if not name.isupper()}
    if changed := ", ".join(changed_parameters(ours, read_parameters(new))):
        remarks.append(f"version {version} of {model.name} changes these: {changed}")
    if not is_served(old, version):
        file = str(old / "config.pbtxt")
        remarks.append(f"the version_policy in {file!r} leaves out version {version}")
    return remarks
