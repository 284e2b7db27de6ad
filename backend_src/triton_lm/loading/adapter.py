"""Merges a PEFT adapter into its base model, with the rows of the tokens that it adds."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..api.errors import SetupError
from ..kernels.reference.matrix import frozen
from ..layers.edits import submodules
from ..layers.experts import experts_of
from ..layers.linear import Linear
from .loras.reader import KEEPS_THE_BASE

_USE_FLOATS = "give an unquantized checkpoint, in floats or with --precision int8-weights"
_IN_EXPERTS = ".experts."


class _StandIn(nn.Linear):
    """What PEFT sees in place of a quantized layer. It has no memory."""

    def __init__(self, layer: Linear) -> None:
        matrix = layer.matrix
        super().__init__(matrix.inputs, matrix.outputs, device="meta")
        one = next(matrix.parameters()).new_ones((), dtype=layer.dtype)
        self.weight = frozen(one.expand(matrix.outputs, matrix.inputs))
        self.bias = layer.bias  # type: ignore[assignment]


def changes_experts(folder: str) -> bool:
    from peft import load_peft_weights

    return any(_IN_EXPERTS in key for key in load_peft_weights(folder, device="cpu"))


def merge_adapter(model: Any, folder: str) -> Any:
    """The model with the adapter in its weights. It computes what PEFT does without merging."""
    from peft import PeftModel, load_peft_weights

    saved = load_peft_weights(folder, device="cpu")
    quantized = {path: layer for path, layer in model.named_modules() if type(layer) is Linear}
    has_quantized_experts = bool(experts_of(model))
    if quantized or has_quantized_experts:
        _require_codes_kept(folder, saved, quantized, has_quantized_experts)
    added_rows = _fit_vocabulary(model, saved)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # `_untie` sees to that
        with _stood_in_for(model, quantized):
            adapted = PeftModel.from_pretrained(model, folder, torch_device="cpu")
        _untie(adapted)
        with _quantized_layers_set_aside(model):
            model = adapted.merge_and_unload(safe_merge=True)
    if added_rows and any(table.weight[-added_rows:].isnan().any() for table in _tables(model)):
        raise SetupError(
            f"it adds {added_rows} tokens and lacks their rows in the embedding or the output "
            "layer; save it with save_embedding_layers=True"
        )
    return model


def _require_codes_kept(
    folder: str, saved: Iterable[str], quantized: Iterable[str], has_quantized_experts: bool
) -> None:
    """Refuse an adapter whose change cannot stand beside quantized layers."""
    from peft import LoraConfig

    config = LoraConfig.from_pretrained(folder)
    if config.layer_replication:
        raise SetupError(f"its layer_replication copies quantized layers; {_USE_FLOATS}")
    start = config.init_lora_weights
    if start not in KEEPS_THE_BASE:
        raise SetupError(
            f"its init_lora_weights, {start}, rewrites quantized weights; {_USE_FLOATS}"
        )
    weights = {f"{path}.weight" for path in quantized}
    for key in saved:
        name = key.removeprefix("base_model.model.").replace(".base_layer.", ".")
        if name in weights or (has_quantized_experts and _IN_EXPERTS in name):
            raise SetupError(f"its weight {name} changes quantized weights; {_USE_FLOATS}")


@contextmanager
def _stood_in_for(model: Any, quantized: dict[str, Linear]) -> Iterator[None]:
    """Inside, these layers are ones that PEFT can wrap. Then they return, inside their wrappers."""
    layers: dict[nn.Module, Linear] = {}
    for path, layer in quantized.items():
        stand_in = _StandIn(layer)
        layers[stand_in] = layer
        model.set_submodule(path, stand_in)
    yield
    for parent, name, module in submodules(model):
        if module in layers:
            setattr(parent, name, layers[module])


@contextmanager
def _quantized_layers_set_aside(model: Any) -> Iterator[None]:
    """Keep the LoRA of each quantized layer out of the merge, and beside that layer.

    A merge would round to the same steps again, which erases every change below half a step.
    """
    from bitsandbytes.nn.modules import Linear4bit, Linear8bitLt
    from peft.tuners.lora import LoraLayer

    quantized = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, LoraLayer)
        and isinstance(layer.get_base_layer(), Linear | Linear4bit | Linear8bitLt)
    }
    for name, layer in quantized.items():
        if layer.lora_variant:
            _make_plain(layer)
        model.set_submodule(name, layer.get_base_layer())
    yield
    for name, layer in quantized.items():
        model.set_submodule(name, layer)


@torch.no_grad()
def _make_plain(layer: Any) -> None:
    """A trained DoRA is a LoRA with a fixed scale for each output.

    PEFT works that scale out in every step, from weights that our layers no longer have.
    """
    from peft.utils.integrations import dequantize_module_weight

    if not layer.use_dora["default"]:
        variant = type(layer.lora_variant["default"]).__name__
        raise SetupError(
            f"merging its {variant} into quantized weights would round its changes away; "
            + _USE_FLOATS
        )
    base = layer.get_base_layer()
    update = layer.lora_B.default.weight.float() @ layer.lora_A.default.weight.float()
    weight = dequantize_module_weight(base).to(update) + layer.scaling["default"] * update
    scale = layer.lora_magnitude_vector.default.weight.to(weight) / weight.norm(dim=1)
    shift = (1 - scale) * (0 if base.bias is None else base.bias)  # the bias is not scaled
    layer.lora_variant.clear()
    layer.register_forward_hook(lambda _, inputs, y: torch.addcmul(shift, y, scale).to(y.dtype))


def _tables(model: Any) -> list[Any]:
    """The layers that have a row for each token."""
    return [model.get_input_embeddings(), model.get_output_embeddings()]


def _fit_vocabulary(model: Any, saved: dict[str, Tensor]) -> int:
    """Resize the model to the vocabulary that the adapter was trained with. Returns the growth."""
    names = [name for name, module in model.named_modules() if module in _tables(model)]
    endings = tuple(f".{name}{inner}.weight" for name in names for inner in ("", ".base_layer"))
    endings += tuple(f".{name}.token_adapter.base_layer.weight" for name in names)
    before = model.get_input_embeddings().num_embeddings
    rows = next((len(weight) for key, weight in saved.items() if key.endswith(endings)), before)
    if rows != before:
        model.resize_token_embeddings(rows, mean_resizing=False)
        with torch.no_grad():  # a row that the adapter does not fill must not pass for trained
            for table in _tables(model):
                table.weight[before:] = torch.nan
    return max(0, rows - before)


def _untie(adapted: Any) -> None:
    """Give each adapted layer a weight of its own, so that merging changes no other layer."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    uses = Counter(id(weight) for _, weight in adapted.named_parameters(remove_duplicate=False))
    for module in adapted.modules():
        if isinstance(module, BaseTunerLayer) and type(module.get_base_layer()) is not Linear:
            layer: Any = module.get_base_layer()
            if uses[id(getattr(layer, "weight", None))] > 1:
                uses[id(layer.weight)] -= 1
                layer.weight = frozen(layer.weight.detach().clone())
