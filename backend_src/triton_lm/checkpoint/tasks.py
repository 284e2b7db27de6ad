"""Finds what a checkpoint is for, from its configs alone."""

import importlib.util
from pathlib import Path
from typing import Any

from ..api.errors import SetupError, brief
from ..api.tasks import Task
from .configs import MODEL_CONFIG, read_configs
from .modules import OPTIONS, has_modules, model_type_of

T5_TYPES = ("t5", "mt5", "umt5")
_CROSS_ENCODER_KEYS = ("sentence_transformers", "sbert_ce_default_activation_function")


def find_task(folder: Path) -> Task:
    """It is "generate" if the files show no other, even for a checkpoint that cannot."""
    config = read_configs(folder).get(MODEL_CONFIG, {})
    library_class = _library_class(folder)
    if library_class == "SentenceTransformer":
        return "embed"
    if not _has_head(config):
        if library_class:
            return "rerank"
        is_bare = _class_of(config).endswith("Model") and "Head" not in _class_of(config)
        return "embed" if is_bare and _is_encoder(config) else "generate"
    if len(labels_of(folder, config)) > 1:
        return "classify"
    if library_class or any(key in config for key in _CROSS_ENCODER_KEYS):
        return "rerank"
    # What has one score and is no cross-encoder is a regression, or a causal reward model.
    return "rerank" if _is_encoder(config) and not config.get("problem_type") else "classify"


def require_task(folder: Path, config: dict[str, Any], task: str) -> None:
    """Raise unless the checkpoint can do this task, which is one that pools."""
    library_class = _library_class(folder)
    model_class = _class_of(config) or "model"
    is_t5 = config.get("model_type") in T5_TYPES
    if library_class and (library_class == "SentenceTransformer") != (task == "embed"):
        problem = f"it is a {library_class} of sentence-transformers; drop --task"
    elif task == "embed" and config.get("is_encoder_decoder") and not is_t5:
        problem = f"it is a {model_class}; of encoder-decoders, only T5's encoder runs alone"
    elif task != "embed" and not _has_head(config):
        problem = (
            f"it is a {model_class}, which has no head for classifying sequences (a LogitScore "
            "module is none); give one that has, or for a language model, --task generate"
        )
    elif task == "rerank" and (count := len(labels_of(folder, config))) != 1:
        problem = f"it has {count} labels, and so gives no single score; use --task classify"
    else:
        return
    raise SetupError(f"the checkpoint in {str(folder)!r} cannot {task}: {problem}")


def labels_of(folder: Path, config: dict[str, Any]) -> tuple[str, ...]:
    """In the order of the head's logits, with transformers' defaults."""
    if not (names := config.get("id2label")):
        return tuple(f"LABEL_{number}" for number in range(config.get("num_labels") or 2))
    numbers = [str(number) for number in range(len(names))]
    if names.keys() != set(numbers):
        raise SetupError(
            f"in {str(folder / MODEL_CONFIG)!r}, id2label must have the keys 0 to "
            f"{len(names) - 1}, got {brief([*names])}"
        )
    return tuple(str(names[number]) for number in numbers)


def _library_class(folder: Path) -> str:
    """The class of sentence-transformers that saved the checkpoint, or ""."""
    if not has_modules(folder):
        return ""
    name = model_type_of(folder)
    if name not in ("SentenceTransformer", "CrossEncoder"):
        raise SetupError(
            f"in {str(folder / OPTIONS)!r}, model_type is {brief(name)}; triton-lm serves a "
            "SentenceTransformer or a CrossEncoder, and no sparse or multi-vector model"
        )
    return name


def _class_of(config: dict[str, Any]) -> str:
    return str((config.get("architectures") or [""])[0])


def _has_head(config: dict[str, Any]) -> bool:
    return _class_of(config).endswith("ForSequenceClassification")


def _is_encoder(config: dict[str, Any]) -> bool:
    """Whether its type has a masked language model. Importing that table would take seconds."""
    if config.get("is_encoder_decoder") or config.get("is_decoder"):
        return False
    if "AutoModelForMaskedLM" in (config.get("auto_map") or {}):
        return True
    spec = importlib.util.find_spec("transformers")
    if spec is None or spec.origin is None:
        raise SetupError("finding this checkpoint's task needs transformers; give --task")
    source = Path(spec.origin).with_name("models").joinpath("auto/modeling_auto.py")
    _, _, rest = source.read_text("utf-8").partition("\nMODEL_FOR_MASKED_LM_MAPPING_NAMES = ")
    table, _, _ = rest.partition("\n)")
    return f'("{config.get("model_type")}",' in table
