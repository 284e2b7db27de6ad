"""A model's versions, and the parameters of each.

Triton gives all versions one config.pbtxt, and reloads them all when a parameter in it changes.
So a version that is stamped beside others keeps its parameters in its own folder, together with
what config.pbtxt said then. Whatever has changed in config.pbtxt since is the user's edit.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .errors import SetupError, brief
from .loras import PREFIX
from .settings import SOURCES
from .stamp import Stamp

SETTINGS_FILE = "settings.json"
_OWN, _SHARED = "parameters", "config_when_stamped"  # the two keys of that file
_FILES = (*SOURCES, "chat_template")
_REVISIONS = {revision: source for source, revision in SOURCES.items()}


def versions_of(model_dir: Path) -> list[int]:
    """Oldest first."""
    names = [path.name for path in model_dir.glob("*") if path.is_dir()]
    return sorted(int(name) for name in names if re.fullmatch(r"0|[1-9][0-9]*", name))


def write_settings(folder: Path, own: Mapping[str, str], config: Mapping[str, str]) -> None:
    content = {_OWN: dict(own), _SHARED: dict(sorted(config.items()))}
    text = json.dumps(content, indent=2, ensure_ascii=False)
    (folder / SETTINGS_FILE).write_text(f"{text}\n", "utf-8")


def parameters_of(folder: Path, config: Mapping[str, str]) -> dict[str, str]:
    """The parameters of the version in `folder`, given those of config.pbtxt."""
    own, shared = _read_settings(folder, config)
    for name in _edited(shared, config):
        own.pop(name, None)
        if name in config:
            own[name] = config[name]
    # A version's folder can be copied or renamed, and must then read the files that it holds.
    for name in filter(_names_files, own):
        own[name] = re.sub(r"^\./[0-9]+/", f"./{folder.name}/", own[name])
    return own


def stamp_of(folder: Path, config: Mapping[str, str]) -> Stamp:
    """What the version in `folder` serves. An edit that would take its weights is refused."""
    own, shared = _read_settings(folder, config)
    for name in _edited(shared, config):
        source = _REVISIONS.get(name, name)
        has_its_own = any(own.get(key, "") != shared.get(key, "") for key in (name, source))
        if _names_files(source) and has_its_own and own.get(name) != config.get(name):
            raise SetupError(
                f"{name} was edited in config.pbtxt, and version {folder.name} has a {source} of "
                f"its own; undo the edit, and change one version with build --version N"
            )
    try:
        return Stamp.from_parameters(parameters_of(folder, config))
    except SetupError as error:
        if not (folder / SETTINGS_FILE).exists():
            raise
        raise SetupError(f"in config.pbtxt or {folder.name}/{SETTINGS_FILE}, {error}") from None


def edits_of(folder: Path, config: Mapping[str, str]) -> list[str]:
    """The parameters in which config.pbtxt overrides the version's own file."""
    _, shared = _read_settings(folder, config)
    return _edited(shared, config)


def _edited(shared: Mapping[str, str], config: Mapping[str, str]) -> list[str]:
    return sorted(name for name in {*shared, *config} if shared.get(name) != config.get(name))


def _names_files(parameter: str) -> bool:
    return parameter in _FILES or parameter.startswith(PREFIX)


def _read_settings(
    folder: Path, config: Mapping[str, str]
) -> tuple[dict[str, str], dict[str, str]]:
    """The version's parameters, and those of config.pbtxt when it was stamped."""
    file = folder / SETTINGS_FILE
    if not file.exists():
        return dict(config), dict(config)
    try:
        content = json.loads(file.read_bytes(), object_pairs_hook=_without_repeats)
        if not isinstance(content, dict) or content.keys() != {_OWN, _SHARED}:
            raise ValueError(f"it must have just the keys {_OWN} and {_SHARED}")
        return _as_text(content[_OWN]), _as_text(content[_SHARED])
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {str(file)!r}: {error}; repair it, as UTF-8") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = {}
    for name, value in pairs:
        if name in values:
            raise ValueError(f"{brief(name)} is given twice")
        values[name] = value
    return values


def _as_text(parameters: object) -> dict[str, str]:
    """Parameters are text, but a user will write 8 or true without quotes."""
    if not isinstance(parameters, dict):
        raise ValueError(f"{brief(parameters)} must be an object")
    for name, value in parameters.items():
        if not isinstance(value, str | int):
            raise ValueError(f"{brief(name)} must be text, a whole number, true or false")
    return {name: str(value) for name, value in parameters.items()}
