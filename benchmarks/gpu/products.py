"""Times the products of one layer in each weight format, beside humming-kernels."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from triton.testing import do_bench_cudagraph

from tests.support.grouped import FORMATS, random_grouped
from triton_lm.devices.machine import give_back_memory
from triton_lm.kernels.cuda.matrix import pack, stack, use_fp8
from triton_lm.kernels.reference.matrix import FloatMatrix, Int8Matrix, Matrix
from triton_lm.kernels.reference.stack import Stack

from .machine import Workspace
from .reference import DEVICE
from .report import Cells, Row

TOKENS = (1, 16, 64, 256, 2048)
COLUMNS = dict.fromkeys(map(str, TOKENS), "7.1f")
# [outputs, inputs]. Together they overflow the card's cache, as a model's weights do.
_LLAMA_8B = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
_GPT_OSS_20B = ((5760, 2880), (2880, 2880))
_EXPERTS = 32
_CHOSEN = 4
_TINY = ((16, 128),)

FLOATS = "16 bits"
TUNED_INT8 = "int8 as served"  # on the kernel in int8.py; "int8" is on that of the other formats
MIXTURES = {f"{name} experts": name for name in ("MXFP4", "int4", "FP8 in blocks")}
NAMES = (FLOATS, TUNED_INT8, *FORMATS, *MIXTURES)

_FP8 = "float8e4m3"
_FP4 = "float4e2m1"
HUMMING: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {  # the weights, and the activations
    "int4": ({"dtype": "uint4", "group_size": 32, "has_zero_point": True}, {}),
    "AWQ": ({"dtype": "uint4", "group_size": 128, "has_zero_point": True}, {}),
    "MXFP4": ({"dtype": _FP4, "group_size": 32, "scale_dtype": "float8e8m0"}, {}),
    "NVFP4": ({"dtype": _FP4, "group_size": 16, "scale_dtype": _FP8, "scale_2_type": "tensor"}, {}),
    "FP8": ({"dtype": _FP8}, {"dtype": _FP8}),
    "FP8 in blocks": (
        {"dtype": _FP8, "group_size": 128, "group_size_n": 128},
        {"dtype": _FP8, "group_size": 128},
    ),
    "int8": ({"dtype": "uint8"}, {}),
}


class Layer:
    """Some products, each with the width of its input."""

    def __init__(self, workspace: Workspace, name: str) -> None:
        give_back_memory()
        torch.manual_seed(0)
        shapes = _GPT_OSS_20B if name in MIXTURES else _LLAMA_8B
        self.shapes = _TINY if workspace.tiny else shapes
        has_bf16 = DEVICE == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        self.dtype = torch.bfloat16 if has_bf16 else torch.float16
        self.products = nn.ModuleList()

    def step(self, tokens: int) -> Callable[[], list[Tensor]]:
        choices = torch.rand(tokens, _EXPERTS, device=DEVICE).topk(_CHOSEN).indices
        calls = []
        for product, (_, inputs) in zip(self.products, self.shapes, strict=True):
            x = torch.randn(tokens, inputs, dtype=self.dtype, device=DEVICE)
            if isinstance(product, Stack):
                calls.append(partial(_through_experts, product, x, choices))
            else:
                calls.append(partial(product, x, None))  # the bias, or humming's outputs
        return lambda: [call() for call in calls]

    def times(self) -> Cells:
        return {str(tokens): microseconds(self.step(tokens)) for tokens in TOKENS}


def _through_experts(experts: Stack, x: Tensor, choices: Tensor) -> Tensor:
    return experts.forward(x, None, experts.route(choices))


def microseconds(step: Callable[[], Any]) -> float:
    return 1000 * do_bench_cudagraph(step, rep=10, return_mode="median")


def _matrix(name: str, shape: tuple[int, int], dtype: torch.dtype) -> Matrix:
    plain = random_grouped(name if name in FORMATS else "int8", *shape, DEVICE)
    if name == FLOATS:
        return FloatMatrix(plain.dense(dtype))
    if name == TUNED_INT8:
        return Int8Matrix(plain.codes.view(torch.int8), plain.scales[..., None], plain.inputs)
    return plain


def our_layer(workspace: Workspace, name: str) -> Layer:
    """As a load makes it, which compares every variant with the reference."""
    layer = Layer(workspace, name)
    for shape in layer.shapes:
        if name in MIXTURES:
            matrices = [_matrix(MIXTURES[name], shape, layer.dtype) for _ in range(_EXPERTS)]
            layer.products.append(stack(matrices, layer.dtype))
        else:
            layer.products.append(pack(_matrix(name, shape, layer.dtype), layer.dtype))
    use_fp8(layer.products, True)
    return layer


def ours(workspace: Workspace, name: str, title: str) -> Row:
    return Row(title, our_layer(workspace, name).times())


def humming(workspace: Workspace, name: str, title: str) -> Row:
    if not importlib.util.find_spec("humming"):
        return Row(title, missing="it needs the package humming-kernels")
    from humming.layer import HummingLayer

    layer = Layer(workspace, name)
    weights, activations = HUMMING[name]
    for outputs, inputs in layer.shapes:
        peer = HummingLayer(outputs, inputs, {**weights}, {**activations}, torch_dtype=layer.dtype)
        peer.to(DEVICE)
        peer.load_from_unquantized(torch.randn(outputs, inputs, dtype=layer.dtype, device=DEVICE))
        peer.transform()
        layer.products.append(peer)
    return Row(title, layer.times())
