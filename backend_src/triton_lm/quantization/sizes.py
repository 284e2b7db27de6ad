"""Tells from_pretrained how small the weights will be, so that it can place the layers.

With this config it also reads one weight at a time, and keeps a checkpoint's integers as they are.
"""

from typing import Any

from torch import Tensor
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

_METHOD = "triton_lm"


@register_quantization_config(_METHOD)
class QuantizedSizes(QuantizationConfigMixin):
    def __init__(self, widths: dict[str, float], quant_method: Any = _METHOD) -> None:
        self.widths = widths  # the bytes for each weight, by the parameter's name
        self.quant_method = quant_method


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    is_trainable = False
    quantization_config: QuantizedSizes

    def is_serializable(self) -> bool:
        return False

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return self.quantization_config.widths.get(param_name, param.element_size())

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        """Whether transformers leaves the parameter's shape for us to check."""
        return self.pre_quantized and param_name in self.quantization_config.widths
