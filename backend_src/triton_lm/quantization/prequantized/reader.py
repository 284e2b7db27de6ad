"""Loads a quantized checkpoint through from_pretrained, which never sees a quantized tensor.

In place of each quantized weight, transformers gets a column of *row numbers*, [outputs, 1]. It
renames, joins and stacks those as it would the weights, for instance into a mixture's experts.
Afterwards the numbers in each parameter say which stored rows belong there.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...checkpoint.files import files_of
from ...kernels.reference.matrix import Matrix
from ...layers.edits import submodules
from ...layers.expert_stacks import stack_names
from ...layers.experts import Experts
from ...layers.linear import Linear, is_stock_linear, with_hook_of
from .layouts import PART_NAMES, Codes, Config, as_matrix, count_outputs, is_readable, unpack

_METHOD = "triton_lm_row_numbers"
_ROWS = 1 << 32  # a row's number is its layer's number times this, plus its place in the layer


def can_read(config: Any, folder: Path) -> bool:
    """Whether we know the format, and every quantized tensor in the files."""
    if not is_readable(getattr(config, "quantization_config", None) or {}):
        return False
    with _opened(folder) as tensors:
        return bool(_take_quantized_layers(tensors)) and not any(
            # AWQ divides the activations of some older models by scales of their own.
            (key.endswith(".scales") and not tensor[...].eq(1).all())
            or tensor.get_dtype().startswith(("F8", "I8"))
            for key, tensor in tensors.items()
        )


def loaded_bytes(folder: Path, dtype: torch.dtype) -> int:
    """About the memory of the weights, where those that are not quantized become `dtype`."""
    with _opened(folder) as tensors:
        parts = [
            each for layer in _take_quantized_layers(tensors).values() for each in layer.values()
        ]
        floats = sum(math.prod(each.get_shape()) for each in tensors.values())
        return floats * dtype.itemsize + sum(each[...].nbytes for each in parts)


@contextmanager
def _opened(folder: Path) -> Iterator[dict[str, Any]]:
    """Each tensor of the checkpoint, by name. Indexing one reads it."""
    with ExitStack() as stack:
        paths = (each for each in files_of(folder) if each.suffix == ".safetensors")
        files = [stack.enter_context(safe_open(each, "pt")) for each in paths]
        yield {name: file.get_slice(name) for file in files for name in file.keys()}  # noqa: SIM118


def read_quantized(skeleton: Any, stored: Config, folder: Path, **arguments: Any) -> Any:
    """As from_pretrained with `output_loading_info`, for a model like `skeleton`."""
    config = copy.deepcopy(skeleton.config)
    width = loaded_bytes(folder, arguments["dtype"]) / skeleton.num_parameters()
    config.quantization_config = {"quant_method": _METHOD, "bytes_per_weight": width}
    with _opened(folder) as tensors:
        layers = _take_quantized_layers(tensors)
        for number, (path, parts) in enumerate(layers.items()):
            outputs = count_outputs({name: part.get_shape() for name, part in parts.items()})
            tensors[f"{path}.weight"] = number * _ROWS + torch.arange(outputs)[:, None]
        model, report = type(skeleton).from_pretrained(
            None, config=config, state_dict=tensors, **arguments
        )
        _Rows(list(layers.values()), stored).put_into(model, skeleton, arguments["dtype"])
    return model, report


def _take_quantized_layers(tensors: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Move their parts out of `tensors`."""
    modules: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for key, tensor in tensors.items():
        path, _, name = key.rpartition(".")
        if name in PART_NAMES:
            modules[path][name] = tensor
    layers = {
        path: parts
        for path, parts in modules.items()
        if count_outputs({name: part.get_shape() for name, part in parts.items()})
    }
    for path, parts in layers.items():
        for name in parts:
            del tensors[f"{path}.{name}"]
    return layers


class _Rows:
    """The rows of the checkpoint's quantized layers, by their numbers."""

    def __init__(self, layers: list[dict[str, Any]], stored: Config) -> None:
        self._layers, self._stored = layers, stored

    def put_into(self, model: Any, skeleton: Any, dtype: torch.dtype) -> None:
        """`skeleton` has the shapes that the weights must have."""
        paths = {module: path for path, module in model.named_modules()}
        for parent, name, module in submodules(model):
            names = ("weight",) if is_stock_linear(module) else stack_names(module)
            if not names or not all(_is_numbers(getattr(module, each)) for each in names):
                continue
            expected = skeleton.get_submodule(paths[module])
            new: nn.Module
            if is_stock_linear(module):
                shape = (expected.weight.T if type(module) is Conv1D else expected.weight).shape
                new = Linear(self._matrix(module.weight, shape), module.bias, dtype)
            else:
                shapes = {each: getattr(expected, each).shape[1:] for each in names}
                matrices = {
                    each: [self._matrix(rows, shape) for rows in getattr(module, each)]
                    for each, shape in shapes.items()
                }
                new = Experts(module, matrices, dtype)
            setattr(parent, name, with_hook_of(module, new))
        shapes = {path: each.shape for path, each in skeleton.named_parameters()}
        for path, weight in model.named_parameters():
            if _is_numbers(weight):  # a router or an embedding, which needs floats
                weight.data = self._matrix(weight, shapes[path]).dense(dtype)
            if weight.shape != shapes.get(path, weight.shape):
                raise ValueError(f"{path} does not have the shape that config.json gives it")

    def _matrix(self, numbers: Tensor, shape: torch.Size) -> Matrix:
        """`numbers` is [outputs, 1], on the device where the matrix belongs."""
        if numbers.is_meta:
            raise ValueError("quantized weights cannot be offloaded; change --device-map")
        flat, pieces = numbers.flatten().cpu(), list[Codes]()
        layers, counts = (flat // _ROWS).unique_consecutive(return_counts=True)
        for layer, rows in zip(layers.tolist(), (flat % _ROWS).split(counts.tolist()), strict=True):
            parts = {name: part[...] for name, part in self._layers[layer].items()}
            codes, scales, zeros, groups = unpack(parts, self._stored)
            pieces.append(Codes(codes[rows], scales[rows], zeros[rows], groups))
        if not all(torch.equal(each.groups, pieces[0].groups) for each in pieces):
            raise ValueError("layers that transformers joins have different groups")
        codes, scales, zeros, _ = map(torch.cat, zip(*pieces, strict=True))
        if codes.shape != shape:
            raise ValueError(f"a layer is {[*codes.shape]}, and config.json makes it {[*shape]}")
        return as_matrix(Codes(codes, scales, zeros, pieces[0].groups)).to(numbers.device)


def _is_numbers(weight: Tensor) -> bool:
    return weight.dtype == torch.int64 and weight.shape[-1:] == (1,)


@register_quantization_config(_METHOD)
class _Config(QuantizationConfigMixin):
    def __init__(self, quant_method: Any, bytes_per_weight: float) -> None:
        self.quant_method, self.bytes_per_weight = quant_method, bytes_per_weight


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    """With a quantizer, transformers keeps the integers, and leaves their shapes to us."""

    is_trainable = False
    quantization_config: _Config

    @property
    def quantized_element_size(self) -> float:
        """For an automatic device map."""
        return self.quantization_config.bytes_per_weight

    def is_serializable(self) -> bool:
        return False

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        path, _, name = param_name.rpartition(".")
        return name in ("weight", *stack_names(model.get_submodule(path)))
