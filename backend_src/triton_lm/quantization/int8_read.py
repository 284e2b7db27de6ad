"""Makes transformers quantize each weight to int8 as it reads it, for `int8-weights`."""

from typing import Any

from torch import Tensor
from transformers.core_model_loading import ConversionOps
from transformers.integrations.accelerate import get_device
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer, get_keys_to_not_convert
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..kernels.reference.matrix import INT8_GROUP, frozen
from ..layers.linear import is_stock_linear
from .int8 import quantize

_METHOD = "triton_lm_int8_weights"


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
