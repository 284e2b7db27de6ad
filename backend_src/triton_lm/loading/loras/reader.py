"""Reads a LoRA as PEFT understands it, and refuses what cannot be applied token by token."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...api.errors import SetupError, brief, first_line
from ...checkpoint.configs import ADAPTER_CONFIG, read_configs
from ..adapter_names import named_for

MERGE = "merge it into a model of its own with --adapter"
# Keys of adapter_config.json that change no forward, or that PEFT resolves into ranks and scales.
_PLAIN_KEYS = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode", "revision"),
    *("base_model_name_or_path", "r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern"),
    *("alpha_pattern", "target_modules", "exclude_modules", "layers_to_transform"),
    *("layers_pattern", "fan_in_fan_out", "ensure_weight_tying", "runtime_config", "eva_config"),
    *("megatron_core", "qalora_group_size"),  # defaults of variants that other keys turn on
}
# The values of init_lora_weights that leave the base as it is. Others rewrite it.
KEEPS_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
_PLAIN_VALUES = {
    "bias": ("none",),
    "init_lora_weights": KEEPS_THE_BASE,
}


class Factors(NamedTuple):
    """One LoRA's update to one matrix, which is scale * up @ down."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float


def read_lora(name: str, folder: str, skeleton: Any) -> dict[str, Factors]:
    """By the path of the layer. `skeleton` is the base model on `meta`, and is used up."""
    try:
        require_plain(read_configs(Path(folder))[ADAPTER_CONFIG])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # what PEFT warns of, we refuse
            model = _hollow(skeleton)
            with named_for(model, folder) as renamed:
                return _factors(renamed, model)
    except Exception as error:
        raise SetupError(f"cannot use the LoRA {name!r}: {first_line(error)}") from error


def require_plain(values: dict[str, Any]) -> None:
    """Any other key that is set counts as a variant, so that a new one of PEFT's cannot slip by."""
    kind = values.get("peft_type")
    if kind != "LORA":
        raise SetupError(f"its peft_type is {brief(kind)}, and only LORA can be served")
    for key, value in values.items():
        if value and key not in _PLAIN_KEYS and value not in _PLAIN_VALUES.get(key, ()):
            raise SetupError(f"it sets {key} to {brief(value)}, which --lora lacks; {MERGE}")


def misfit(path: str) -> SetupError:
    return SetupError(
        f"its weights do not fit this checkpoint's layers, starting at {path}; "
        "give the base model that it was trained on"
    )


def _hollow(model: Any) -> Any:
    """The architecture, with weights that take no memory. On `meta`, PEFT would drop the LoRA's."""
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(torch.zeros(()).expand(weight.shape)))
    return model


def _factors(folder: str, model: Any) -> dict[str, Factors]:
    from peft import LoraConfig, PeftModel, load_peft_weights, set_peft_model_state_dict
    from peft.tuners.lora import Linear, LoraLayer

    weights = load_peft_weights(folder, device="cpu")
    head = model.get_output_embeddings()
    adapted = PeftModel(model, LoraConfig.from_pretrained(folder))
    layers: dict[str, Any] = {p: m for p, m in model.named_modules() if isinstance(m, LoraLayer)}
    for path, layer in layers.items():
        if type(layer) is not Linear or layer.get_base_layer() is head:
            raise SetupError(f"it targets {path}, which is no linear layer of a block; {MERGE}")
    for key, weight in weights.items():
        if not key.endswith((".lora_A.weight", ".lora_B.weight")):
            raise SetupError(f"it replaces the weight {key}; {MERGE}")
        if not weight.isfinite().all():
            raise SetupError(f"its weight {key} is not finite; train it again")
    # A weight of the wrong shape is then left out, and so counts as missing.
    report: Any = set_peft_model_state_dict(adapted, weights, ignore_mismatched_sizes=True)
    for key in (*(k for k in report.missing_keys if ".lora_" in k), *report.unexpected_keys):
        layer_name = key.removeprefix("base_model.model.").split(".lora_")[0]
        raise misfit(layer_name)
    return {
        path: Factors(
            layer.lora_A.default.weight.detach(),
            layer.lora_B.default.weight.detach(),
            layer.scaling["default"],
        )
        for path, layer in layers.items()
    }
