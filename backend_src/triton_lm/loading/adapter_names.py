"""Renames an adapter that was trained on another class of the same model.

A vision-language checkpoint's text layers have one path in the whole model, and another in the
class for its text alone. PEFT names an adapter's weights and targets by those paths.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors.torch import save_file

from ..api.errors import SetupError

_PEFT_ROOT = "base_model.model."
# Where the text layers lie, the most specific first. The second is from transformers 4.
_TEXT_ROOTS = ("model.language_model.", "language_model.model.", "model.text_model.", "model.")
_TEXT_ALONE = _TEXT_ROOTS[-1]
_HEADS = ("language_model.lm_head.", "lm_head.")
_OLD_LEVEL = "vision_model."  # which CLIP and SigLIP had in transformers 4

Renames = dict[str, str]  # from the start of a trained name to the start of ours


@contextmanager
def named_for(model: Any, folder: str) -> Iterator[str]:
    """The adapter's folder, or a renamed copy. A class for text alone gets only the text's."""
    from peft import LoraConfig, load_peft_weights

    saved = load_peft_weights(folder, device="cpu")
    config: Any = LoraConfig.from_pretrained(folder)
    keys = translate([path for path, _ in model.named_modules()], saved, config)
    if keys == _without_root(saved):
        yield folder
        return
    with TemporaryDirectory() as copy:
        config.save_pretrained(copy)
        tensors = {_PEFT_ROOT + ours: saved[theirs].clone() for ours, theirs in keys.items()}
        save_file(tensors, Path(copy, "adapter_model.safetensors"))
        yield copy


def translate(modules: list[str], saved_keys: Iterable[str], config: Any) -> dict[str, str]:
    """The saved keys, by their names in a model with these modules. `config` is made to match."""
    keys = _without_root(saved_keys)
    paths = [f"{path}." for path in modules]
    ours = _text_root(paths)
    renames = _beside_text(paths, ours, list(keys))
    if theirs := _text_root(key for key in keys if not key.startswith(tuple(renames))):
        renames[theirs] = ours
    if not ours or all(old == new for old, new in renames.items()):
        return keys
    head = next((start for start in _HEADS if start in paths), _HEADS[-1])
    trained_head = _first_start(_HEADS, keys) or _HEADS[-1]
    renames[trained_head] = head
    renamed = {}
    for key, saved_key in keys.items():
        if start := _first_start(renames, [key]):
            renamed[renames[start] + key.removeprefix(start)] = saved_key
        elif ours != _TEXT_ALONE:
            raise SetupError(f"its weight {key} fits no part of this checkpoint")
    _retarget(config, paths, renames)
    return renamed


def _without_root(saved_keys: Iterable[str]) -> dict[str, str]:
    return {key.removeprefix(_PEFT_ROOT): key for key in saved_keys}


def _first_start(starts: Iterable[str], names: Iterable[str]) -> str:
    """The first of `starts` with which some name begins, or ""."""
    listed = list(names)
    return next((start for start in starts if any(n.startswith(start) for n in listed)), "")


def _text_root(paths: Iterable[str]) -> str:
    return _first_start(_TEXT_ROOTS, paths)


def _beside_text(paths: list[str], text_root: str, keys: list[str]) -> Renames:
    """For the parts beside the text model, such as a tower and a projector, that `keys` change."""
    if text_root in ("", _TEXT_ALONE):
        return {}
    parent = "model." if text_root.startswith("model.") else ""
    renames = {}
    for part in paths:
        name = part.removeprefix(parent)
        if part.startswith(parent) and name.count(".") == 1 and not text_root.startswith(part):
            starts = [part, name]
            if part + _OLD_LEVEL not in paths:
                starts = [part + _OLD_LEVEL, name + _OLD_LEVEL, *starts]
            if theirs := _first_start(starts, keys):
                renames[theirs] = part
    return renames


def _retarget(config: Any, paths: list[str], renames: Renames) -> None:
    """Replace the config's patterns by the exact layers that they pick under the trained names."""
    from peft.tuners.tuners_utils import check_target_module_exists
    from peft.utils.other import get_pattern_key

    trained_as = {
        path.removesuffix("."): (theirs + path.removeprefix(ours)).removesuffix(".")
        for theirs, ours in renames.items()
        for path in paths
        if path.startswith(ours)
    }
    targets = [
        path for path, name in trained_as.items() if check_target_module_exists(config, name)
    ]
    for pattern_name in ("rank_pattern", "alpha_pattern"):
        pattern = getattr(config, pattern_name) or {}
        keys = {path: get_pattern_key(list(pattern), trained_as[path]) for path in targets}
        setattr(
            config, pattern_name, {path: pattern[k] for path, k in keys.items() if k in pattern}
        )
    # As a regular expression, since PEFT would shorten a long list to endings that a tower has too.
    config.target_modules = "|".join(map(re.escape, targets))
    config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
