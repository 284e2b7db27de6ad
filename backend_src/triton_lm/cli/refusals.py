"""Refuses a checkpoint that cannot be served, from its name and its config alone."""

import importlib.util
from pathlib import Path
from typing import Any

from ..api.errors import SetupError, brief
from ..checkpoint.configs import MODEL_CONFIG
from ..checkpoint.files import files_of
from ..checkpoint.quantization import USE_ORIGINAL, stored_quantization

_GENERATIVE = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "MTModel", "Decoder")
_NOT_TEXT = ("num_mel_bins", "input_feat_per_channel")  # speech models generate too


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


def _transformers_names(name: object, pattern: str) -> bool:
    """Whether its tables in these files have the name. Importing them would take seconds.

    Without transformers in this Python, only the load can tell.
    """
    spec = importlib.util.find_spec("transformers")
    if spec is None or spec.origin is None:
        return True
    files = Path(spec.origin).parent.glob(pattern)
    return any(f'"{name}"' in file.read_text("utf-8") for file in files)
