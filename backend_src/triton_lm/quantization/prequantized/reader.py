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
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from ...checkpoint.files import files_of
from ...kernels.reference.matrix import Matrix
from ...layers.edits import submodules
from ...layers.expert_stacks import stack_names
from ...layers.experts import Experts
from ...layers.linear import Linear, is_stock_linear, matrix_of, with_hook_of
from ..sizes import QuantizedSizes
from .layouts import PART_NAMES, Codes, Config, as_matrix, count_outputs, is_readable, unpack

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
        layers = _take_quantized_layers(tensors).values()
        codes = sum(part[...].nbytes for parts in layers for part in parts.values())
        floats = sum(math.prod(tensor.get_shape()) for tensor in tensors.values())
        return codes + floats * dtype.itemsize


@contextmanager
def _opened(folder: Path) -> Iterator[dict[str, Any]]:
    """Each tensor of the checkpoint, by name. Indexing one reads it."""
    with ExitStack() as stack:
        paths = (path for path in files_of(folder) if path.suffix == ".safetensors")
        files = [stack.enter_context(safe_open(path, "pt")) for path in paths]
        yield {name: file.get_slice(name) for file in files for name in file.keys()}  # noqa: SIM118


def read_quantized(skeleton: Any, stored: Config, folder: Path, **arguments: Any) -> Any:
    """As from_pretrained with `output_loading_info`, for a model like `skeleton`."""
    config = copy.deepcopy(skeleton.config)
    width = loaded_bytes(folder, arguments["dtype"]) / skeleton.num_parameters()
    keys = (
        f"{path}.{name}"
        for path, module in skeleton.named_modules(remove_duplicate=False)
        for name in ("weight", *stack_names(module))
    )
    config.quantization_config = QuantizedSizes(dict.fromkeys(keys, width)).to_dict()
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


@dataclass
class _Rows:
    """The rows of the checkpoint's quantized layers, by their numbers."""

    layers: list[dict[str, Any]]
    stored: Config

    def put_into(self, model: Any, skeleton: Any, dtype: torch.dtype) -> None:
        """`skeleton` has the shapes that the weights must have."""
        paths = {module: path for path, module in model.named_modules()}
        for parent, name, module in submodules(model):
            names = ("weight",) if is_stock_linear(module) else stack_names(module)
            if not names or not all(_is_numbers(getattr(module, key)) for key in names):
                continue
            expected = skeleton.get_submodule(paths[module])
            new: nn.Module
            if is_stock_linear(module):
                shape = matrix_of(module, expected.weight).shape
                new = Linear(self._matrix(module.weight, shape), module.bias, dtype)
            else:
                shapes = {key: getattr(expected, key).shape[1:] for key in names}
                matrices = {
                    key: [self._matrix(rows, shapes[key]) for rows in getattr(module, key)]
                    for key in names
                }
                new = Experts(module, matrices, dtype)
            setattr(parent, name, with_hook_of(module, new))
        shapes = {path: weight.shape for path, weight in skeleton.named_parameters()}
        for path, weight in model.named_parameters():
            if _is_numbers(weight):  # a router or an embedding, which needs floats
                weight.data = self._matrix(weight, shapes[path]).dense(dtype)
            if weight.shape != shapes.get(path, weight.shape):
                raise ValueError(f"{path} does not have the shape that config.json gives it")

    def _matrix(self, numbers: Tensor, shape: torch.Size) -> Matrix:
        """`numbers` is [outputs, 1], on the device where the matrix belongs."""
        if numbers.is_meta:
            raise ValueError("quantized weights cannot be offloaded; change --device-map")
        flat = numbers.flatten().cpu()
        pieces = []
        layers, counts = (flat // _ROWS).unique_consecutive(return_counts=True)
        for layer, rows in zip(layers.tolist(), (flat % _ROWS).split(counts.tolist()), strict=True):
            parts = {name: part[...] for name, part in self.layers[layer].items()}
            codes, scales, zeros, groups = unpack(parts, self.stored)
            pieces.append(Codes(codes[rows], scales[rows], zeros[rows], groups))
        if not all(torch.equal(piece.groups, pieces[0].groups) for piece in pieces):
            raise ValueError("layers that transformers joins have different groups")
        codes, scales, zeros, _ = map(torch.cat, zip(*pieces, strict=True))
        if codes.shape != shape:
            raise ValueError(f"a layer is {[*codes.shape]}, and config.json makes it {[*shape]}")
        return as_matrix(Codes(codes, scales, zeros, pieces[0].groups)).to(numbers.device)


def _is_numbers(weight: Tensor) -> bool:
    return weight.dtype == torch.int64 and weight.shape[-1:] == (1,)
