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

_PEFT_ROOT = "base_model.model."
# Where the text layers lie, the most specific first. The second is from transformers 4.
_TEXT_ROOTS = ("model.language_model.", "language_model.model.", "model.text_model.", "model.")
_HEAD = re.compile(r"^(language_model\.)?lm_head\.")


@contextmanager
def named_for(model: Any, folder: str) -> Iterator[str]:
    """The adapter's folder, or a renamed copy. That leaves out what it changes in any tower."""
    from peft import LoraConfig, load_peft_weights

    saved = load_peft_weights(folder, device="cpu")
    weights = {key.removeprefix(_PEFT_ROOT): weight for key, weight in saved.items()}
    theirs = _text_root(weights)
    ours = _text_root(path for path, _ in model.named_modules())
    if not (theirs and ours) or theirs == ours:
        yield folder
        return
    renamed = {}
    for key, weight in weights.items():
        if key.startswith(theirs):
            renamed[ours + key.removeprefix(theirs)] = weight
        elif _HEAD.match(key):
            renamed[_HEAD.sub("lm_head.", key)] = weight
    config: Any = LoraConfig.from_pretrained(folder)
    _retarget(config, model, ours, theirs)
    with TemporaryDirectory() as copy:
        config.save_pretrained(copy)
        tensors = {_PEFT_ROOT + key: weight.clone() for key, weight in renamed.items()}
        save_file(tensors, Path(copy, "adapter_model.safetensors"))
        yield copy


def _text_root(paths: Iterable[str]) -> str:
    listed = list(paths)
    return next((root for root in _TEXT_ROOTS if any(p.startswith(root) for p in listed)), "")


def _retarget(config: Any, model: Any, ours: str, theirs: str) -> None:
    """Replace the config's patterns by the exact layers that they pick under the trained names."""
    from peft.tuners.tuners_utils import check_target_module_exists
    from peft.utils.other import get_pattern_key

    trained_as = {
        path: theirs + path.removeprefix(ours)
        for path, _ in model.named_modules()
        if path.startswith(ours)
    }
    trained_as["lm_head"] = "lm_head"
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
