"""Refuses a checkpoint or a LoRA that cannot be served, from its name and its config alone."""

import importlib.util
import re
from pathlib import Path
from typing import Any

from ..api.errors import SetupError, brief
from ..checkpoint.configs import MODEL_CONFIG
from ..checkpoint.files import files_of, is_folder
from ..checkpoint.quantization import USE_ORIGINAL, stored_quantization
from .notes import note

_GENERATIVE = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "MTModel", "Decoder")
_NOT_TEXT = ("num_mel_bins", "input_feat_per_channel")  # speech models generate too
# What the name of a quantized or converted copy adds to its original's, as in "-bnb-4bit".
_COPY = re.compile(
    r"^meta-|([-_.](awq|gptq|fp8|dynamic|bnb|unsloth|quantized|int[48]|[48]bit|w[48]a\d+|hf))+$"
)


def refuse_gguf(source: str, folder: Path) -> None:
    """The hub's GGUF repositories are named so, as in "Qwen/Qwen3-8B-GGUF:Q4_K_M"."""
    if source and folder.is_dir():
        is_gguf = any(folder.glob("*.gguf")) and not files_of(folder)
    else:
        is_gguf = source.lower().split(":")[0].endswith((".gguf", "-gguf"))
    if is_gguf:
        raise SetupError(f"{source!r} is GGUF, which is llama.cpp's format; {USE_ORIGINAL}")


def require_servable(source: str, config: dict[str, Any], trust_remote_code: bool) -> None:
    classes = [*(config.get("architectures") or []), *(config.get("auto_map") or {})]
    generative = any(name.endswith(_GENERATIVE) for name in classes)
    if (config.get("architectures") and not generative) or any(key in config for key in _NOT_TEXT):
        raise SetupError(
            f"{source!r} is a {', '.join(classes[:1]) or 'model'}, which does not generate text "
            "from text; give a causal or encoder-decoder language model, or for a text "
            "encoder, --task embed"
        )
    require_known_architecture(source, config, trust_remote_code)


def require_known_architecture(
    source: str, config: dict[str, Any], trust_remote_code: bool
) -> None:
    kind = config.get("model_type")
    if kind and not _transformers_names(kind, "models/auto/*.py"):
        if not config.get("auto_map"):
            raise SetupError(
                f"{source!r} has the model_type {brief(kind)}, which the installed transformers "
                "does not know; upgrade transformers"
            )
        if not trust_remote_code:
            raise SetupError(
                f"{source!r} needs code of its own; read that code, then use --trust-remote-code"
            )


def require_known_quantization(source: str, configs: dict[str, dict[str, Any]]) -> None:
    stored = stored_quantization(configs)
    is_mlx = isinstance(configs[MODEL_CONFIG].get("quantization"), dict)
    method = "MLX" if is_mlx else stored.get("quant_method")
    if method in (None, "modelopt"):  # which we read ourselves
        return
    if not _transformers_names(method, "utils/quantization_config.py"):
        raise SetupError(
            f"{source!r} is quantized with {brief(method)}, which transformers cannot read; "
            + USE_ORIGINAL
        )


def require_same_base(lora: str, trained_on: str, checkpoint: str) -> None:
    """A base of the same shape would take the LoRA and babble. Only the names can show that."""
    names = {_COPY.sub("", Path(source).name.lower()) for source in (trained_on, checkpoint)}
    if not trained_on or len(names) == 1:
        return
    problem = f"the LoRA {lora!r} was trained on {trained_on!r}, not on {checkpoint!r}"
    is_hub_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", trained_on) and not Path(trained_on).is_dir()
    if is_folder(checkpoint) or not is_hub_id:
        note(f"{problem}; check that these are the same weights")
        return  # a folder can have any name
    raise SetupError(
        f"{problem}; give that base, or if these are the same weights, give a copy of the LoRA "
        "whose adapter_config.json has the right base_model_name_or_path"
    )


def _transformers_names(name: object, pattern: str) -> bool:
    """Whether its tables in these files have the name. Importing them would take seconds.

    Without transformers in this Python, only the load can tell.
    """
    spec = importlib.util.find_spec("transformers")
    if spec is None or spec.origin is None:
        return True
    files = Path(spec.origin).parent.glob(pattern)
    return any(f'"{name}"' in file.read_text("utf-8") for file in files)
