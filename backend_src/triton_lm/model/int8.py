"""Turns a model's linear layers into int8: from floats, or from bitsandbytes' codes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.core_model_loading import ConversionOps
from transformers.integrations.accelerate import get_device
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer, get_keys_to_not_convert
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..kernels.reference.matrix import INT8_GROUP, Int8Matrix, frozen
from .edits import submodules
from .linear import Linear, as_linear, is_stock_linear, with_hook_of

_METHOD = "triton_lm_int8_weights"
_AT_ONCE = 1 << 20  # this many weights, to bound the fp32 scratch memory
# LLM.int8 also rounds its activations, which moves a product by about 1%.
_LLM_INT8_TOLERANCE = 0.05


def quantize(module: Any, dtype: torch.dtype | None = None, group: int = INT8_GROUP) -> Linear:
    weight = as_linear(module).weight.detach()
    return Linear(quantize_matrix(weight, group), module.bias, dtype or weight.dtype)


def quantize_matrix(weight: Tensor, group: int = INT8_GROUP) -> Int8Matrix:
    """Rounds with one scale for each `group` inputs of each output."""
    outputs, inputs = weight.shape
    groups = -(-inputs // group)
    codes = weight.new_empty((outputs, groups, group), dtype=torch.int8)
    scales = weight.new_empty(
        (outputs, groups, 1), dtype=torch.float32 if group == inputs else None
    )
    height = max(1, _AT_ONCE // inputs)
    for rows in (slice(start, start + height) for start in range(0, outputs, height)):
        part = pad(weight[rows].float(), (0, -inputs % group)).unflatten(1, (groups, -1))
        scales[rows] = part.abs().amax(2, keepdim=True) / 127
        codes[rows] = (part / scales[rows]).nan_to_num(0).round().clamp(-127, 127)
    return Int8Matrix(codes, scales, inputs)


def quantize_remaining(model: nn.Module, dtype: torch.dtype) -> None:
    """Quantize the linear layers that are still floats. Offloaded ones stay as they are."""
    _replace(
        model,
        lambda layer: is_stock_linear(layer) and not layer.weight.is_meta,
        # transformers keeps some layers in fp32, such as those of T5 that overflow fp16.
        lambda layer: quantize(layer, torch.promote_types(layer.weight.dtype, dtype)),
    )


def quantize_by_rows(model: Any, dtype: torch.dtype) -> None:
    """What bitsandbytes would give: a scale for each row, and an output layer of floats."""
    head = model.get_output_embeddings()
    _replace(
        model,
        lambda layer: is_stock_linear(layer) and layer is not head,
        lambda layer: quantize(layer, dtype, as_linear(layer).matrix.inputs),
    )


def is_llm_int8(module: Any) -> bool:
    """By name, since importing bitsandbytes takes seconds. PEFT has a wrapper of the same name."""
    kind = f"{type(module).__module__}.{type(module).__name__}"
    return kind == "bitsandbytes.nn.modules.Linear8bitLt" and module.weight.dtype == torch.int8


def adopt_bitsandbytes(model: nn.Module, dtype: torch.dtype) -> None:
    """Multiply bitsandbytes' codes and row scales by float activations.

    LLM.int8 chooses which activations to round by looking at the whole batch, so one request
    moves another's logits. It also reads that choice on the host, which rules out graphs.
    """

    def adopt(layer: Any) -> Linear:
        # Each row's largest weight. The first forward moves it from the weight to the state.
        maxima = layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB
        codes, scales = layer.weight.data, maxima.float()[:, None, None] / 127
        ours = Linear(Int8Matrix(codes[:, None], scales, codes.shape[1]), layer.bias, dtype)
        x = torch.randn(2, codes.shape[1], generator=torch.Generator().manual_seed(0))
        x = x.to(codes.device, dtype)
        expected, got = layer(x).float(), ours(x).float()
        if not (got - expected).norm() <= _LLM_INT8_TOLERANCE * expected.norm():
            raise ValueError("a layer's codes and scales do not give bitsandbytes' product")
        return ours

    _replace(model, is_llm_int8, adopt)


def _replace(
    model: nn.Module, wanted: Callable[[Any], bool], convert: Callable[[Any], nn.Module]
) -> None:
    """One layer at a time, so that each old weight is freed before the next is converted."""
    for parent, name, old in submodules(model):
        if wanted(old):
            setattr(parent, name, with_hook_of(old, convert(old)))


@register_quantization_config(_METHOD)
class Int8WeightsConfig(QuantizationConfigMixin):
    """Makes from_pretrained quantize each linear weight as it is read."""

    def __init__(self) -> None:
        self.quant_method: Any = _METHOD


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    """transformers' side of Int8WeightsConfig. The unquantized model never has to fit."""

    is_trainable = False
    quantized_element_size = 1 + 4 / INT8_GROUP

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.waiting: set[str] = set()  # the names of the weights still to quantize
        self._device_map: Any = None

    def is_serializable(self) -> bool:
        return False

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        self._device_map = device_map  # called again once an automatic map has been worked out

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        # The output layer may share its weight, and is tied only after loading.
        later = get_keys_to_not_convert(model)
        layers = (name for name, module in model.named_modules() if is_stock_linear(module))
        self.waiting = {f"{name}.weight" for name in layers if name not in later}

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        # accelerate reads a weight on disk from the checkpoint's own file, in every step.
        placed = isinstance(self._device_map, dict)
        return param_name in self.waiting and not (
            placed and get_device(self._device_map, param_name) == "disk"
        )

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self)


class _Quantize(ConversionOps):
    def __init__(self, quantizer: _Quantizer) -> None:
        self._quantizer = quantizer

    def convert(  # type: ignore[override]
        self, input_dict: dict[str, Any], model: Any, missing_keys: set[str], **kwargs: Any
    ) -> dict[str, Tensor]:
        """Puts a Linear in the model for each weight. Returns what is left to transformers."""
        left = {}
        for name, value in input_dict.items():
            weight = value[0] if isinstance(value, list) else value
            wanted = self._quantizer.param_needs_quantization(model, name)
            self._quantizer.waiting.discard(name)  # from here on transformers checks its shape
            if not wanted or weight.shape != model.get_parameter(name).shape:
                left[name] = weight
                continue
            layer = model.get_submodule(path := name.removesuffix(".weight"))
            layer.weight = frozen(weight)
            model.set_submodule(path, quantize(layer))
            layer.weight = None  # transformers may still hold the old layer
            missing_keys.discard(name)
        return left
