"""How a checkpoint that does not generate turns a text's hidden states into its result."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..api.errors import SetupError, brief
from .configs import MODEL_CONFIG, TEMPLATE_FILE, TOKENIZER_CONFIG, read_configs
from .modules import (
    OPTIONS,
    DenseConfig,
    Module,
    NormalizeConfig,
    Pipeline,
    PoolingConfig,
    has_modules,
    read_module,
    read_pipeline,
    torch_class,
)
from .modules import Pooling as Pooling
from .tasks import find_task as find_task
from .tasks import labels_of, require_task

Activation = Literal["identity", "sigmoid", "softmax"]

_DENSE_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid", "LeakyReLU", "ELU")
_SCORE_ACTIVATIONS: dict[str, Activation] = {"Identity": "identity", "Sigmoid": "sigmoid"}
_PROBLEM_TYPES: dict[str, Activation] = {
    "regression": "identity",
    "single_label_classification": "softmax",
    "multi_label_classification": "sigmoid",
}
_UNLIMITED = 1 << 24  # a tokenizer with no limit saves 1e30


class Dense(NamedTuple):
    """A linear layer of sentence-transformers."""

    folder: Path  # with its weights, `linear.weight` and maybe `linear.bias`
    activation: str  # the name of a class in torch.nn


class Normalize(NamedTuple):
    """Scales a vector to the length 1."""


class Truncate(NamedTuple):
    """Keeps a vector's first values. sentence-transformers does not normalize it again."""

    size: int


Stage = Dense | Normalize | Truncate


@dataclass(frozen=True)
class Recipe:
    # For the executor. With no `pooling`, the checkpoint has a head for classifying sequences, and
    # the result is that head's logits.
    pooling: tuple[Pooling, ...] = ()  # their vectors are joined in this order
    stages: tuple[Stage, ...] = ()  # applied after that

    # For the frontend.
    max_length: int | None = None  # in tokens, if the files state one
    lowercase: bool = False
    chat: bool = False  # whether texts go through the chat template
    prompts: dict[str, str] = field(default_factory=dict)  # by name, put before a text
    default_prompt: str = ""  # a name among those
    pools_prompt: bool = True  # whether a prompt's tokens count in the pooling
    labels: tuple[str, ...] = ()
    activation: Activation = "identity"  # from logits to scores


def read_recipe(folder: Path, task: str) -> Recipe:
    """As sentence-transformers reads it, from configs alone. What we cannot apply is refused."""
    configs = read_configs(folder)
    config = configs.get(MODEL_CONFIG, {})
    require_task(folder, config, task)
    pipeline = read_pipeline(folder, with_head=task != "embed")
    recipe = Recipe(
        max_length=pipeline.transformer.max_length or _own_length(configs),
        lowercase=pipeline.transformer.do_lower_case,
        chat=task != "classify" and _takes_messages(folder, pipeline, configs),
        prompts={name: text or "" for name, text in pipeline.options.prompts.items()},
        default_prompt=pipeline.options.default_prompt_name or "",
    )
    if task == "embed":
        return _with_pooling(recipe, pipeline, config)
    labels = labels_of(folder, config)
    if task == "rerank":
        activation = _cross_encoder_activation(folder, pipeline, config)
    else:
        activation = _classifier_activation(folder, config, len(labels))
    return replace(recipe, labels=labels, activation=activation)


def _takes_messages(folder: Path, pipeline: Pipeline, configs: dict[str, dict[str, Any]]) -> bool:
    if has_modules(folder):
        return "message" in pipeline.transformer.modality_config
    in_config = configs.get(TOKENIZER_CONFIG, {}).get("chat_template")
    return bool(in_config) or (folder / TEMPLATE_FILE).is_file()


def _own_length(configs: dict[str, dict[str, Any]]) -> int | None:
    limits = (
        configs.get(TOKENIZER_CONFIG, {}).get("model_max_length"),
        configs.get(MODEL_CONFIG, {}).get("max_position_embeddings"),
    )
    return min((int(limit) for limit in limits if limit and 0 < limit < _UNLIMITED), default=None)


def _with_pooling(recipe: Recipe, pipeline: Pipeline, config: dict[str, Any]) -> Recipe:
    if not pipeline.modules:  # a checkpoint of plain transformers
        classes = config.get("architectures") or [""]
        is_causal = classes[0].endswith("ForCausalLM") and config.get("is_causal", True)
        return replace(recipe, pooling=("lasttoken" if is_causal else "mean",))
    first, *others = pipeline.modules
    pooling = read_module(first, PoolingConfig)
    stages = [_stage(module) for module in others]
    if size := pipeline.options.truncate_dim:
        stages.append(Truncate(size))
    return replace(
        recipe,
        pooling=pooling.modes,
        stages=tuple(stages),
        pools_prompt=pooling.include_prompt,
    )


def _stage(module: Module) -> Stage:
    if module.kind == "Normalize":
        if module.config.exists():  # older releases saved none
            read_module(module, NormalizeConfig)
        return Normalize()
    path = read_module(module, DenseConfig).activation_function
    return Dense(module.folder, torch_class(module.config, path, _DENSE_ACTIVATIONS))


def _cross_encoder_activation(
    folder: Path, pipeline: Pipeline, config: dict[str, Any]
) -> Activation:
    """sentence-transformers has kept it in three places. The newest counts."""
    section = config.get("sentence_transformers") or {}
    for name, path in (
        (OPTIONS, pipeline.options.activation_fn),
        (MODEL_CONFIG, section.get("activation_fn")),
        (MODEL_CONFIG, config.get("sbert_ce_default_activation_function")),
    ):
        if path:
            return _SCORE_ACTIVATIONS[torch_class(folder / name, path, _SCORE_ACTIVATIONS)]
    return "sigmoid"


def _classifier_activation(folder: Path, config: dict[str, Any], num_labels: int) -> Activation:
    """By the loss that transformers trains it with. So a reward model's score stays as it is."""
    default = "regression" if num_labels == 1 else "single_label_classification"
    problem = config.get("problem_type") or default
    if problem not in _PROBLEM_TYPES:
        raise SetupError(
            f"in {str(folder / MODEL_CONFIG)!r}, problem_type must be one of "
            f"{', '.join(_PROBLEM_TYPES)}, got {brief(problem)}"
        )
    return _PROBLEM_TYPES[problem]
