"""Compares the base that a LoRA was trained on with the checkpoint, by their names."""

import re
from collections.abc import Callable
from pathlib import Path

from ..api.errors import SetupError
from .files import is_folder

# What the name of a quantized or converted copy adds to its original's, as in "-bnb-4bit".
_COPY = re.compile(
    r"^meta-|([-_.](awq|gptq|fp8|dynamic|bnb|unsloth|quantized|int[48]|[48]bit|w[48]a\d+|hf))+$"
)


def require_same_base(
    lora: str, trained_on: str, checkpoint: str, warn: Callable[[str], None]
) -> None:
    """A base of the same shape would take the LoRA and babble. Only the names can show that."""
    names = {_COPY.sub("", Path(source).name.lower()) for source in (trained_on, checkpoint)}
    if not trained_on or len(names) == 1:
        return
    problem = f"the LoRA {lora!r} was trained on {trained_on!r}, not on {checkpoint!r}"
    is_hub_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", trained_on) and not Path(trained_on).is_dir()
    if is_folder(checkpoint) or not is_hub_id:
        warn(f"{problem}; check that these are the same weights")
        return  # a folder can have any name
    raise SetupError(
        f"{problem}; give that base, or if these are the same weights, give a copy of the LoRA "
        "whose adapter_config.json has the right base_model_name_or_path"
    )
