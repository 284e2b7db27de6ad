"""What we do with the layers of a model that bitsandbytes has quantized."""

from typing import Any

import torch
from torch import nn

from ..kernels.reference.matrix import Int8Matrix
from ..layers.edits import submodules
from ..layers.linear import Linear, with_hook_of

# LLM.int8 also rounds its activations, which moves a product by about 1%.
_LLM_INT8_TOLERANCE = 0.05


def is_llm_int8(module: Any) -> bool:
    """By name, since importing bitsandbytes takes seconds. PEFT has a wrapper of the same name."""
    kind = f"{type(module).__module__}.{type(module).__name__}"
    return kind == "bitsandbytes.nn.modules.Linear8bitLt" and module.weight.dtype == torch.int8


def replace_llm_int8(model: nn.Module, dtype: torch.dtype) -> None:
    """Multiply bitsandbytes' codes and row scales by float activations.

    LLM.int8 chooses which activations to round by looking at the whole batch, so one request
    moves another's logits. It also reads that choice on the host, which rules out graphs.
    """
    for parent, name, layer in submodules(model):
        if is_llm_int8(layer):
            setattr(parent, name, with_hook_of(layer, _with_same_codes(layer, dtype)))


def _with_same_codes(layer: Any, dtype: torch.dtype) -> Linear:
    # Each row's largest weight. The first forward moves it from the weight to the state.
    maxima = layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB
    scales = maxima.float()[:, None, None] / 127
    codes = layer.weight.data
    ours = Linear(Int8Matrix(codes[:, None], scales, codes.shape[1]), layer.bias, dtype)
    x = torch.randn(2, codes.shape[1], generator=torch.Generator().manual_seed(0))
    x = x.to(codes.device, dtype)
    expected = layer(x).float()
    if not (ours(x).float() - expected).norm() <= _LLM_INT8_TOLERANCE * expected.norm():
        raise ValueError("a layer's codes and scales do not give bitsandbytes' product")
    return ours


def keep_nf4_in_fp32(model: nn.Module) -> None:
    """Where a CPU has bf16, bitsandbytes would round to it, and fail on odd widths."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False
