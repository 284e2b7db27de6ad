"""Loads a quantized checkpoint through from_pretrained, which never sees a quantized tensor.

In place of each quantized weight, transformers gets a column of *row numbers*. It renames, joins,
stacks and splits those as it would the weights, for instance into a mixture's experts. Afterwards
the numbers in each parameter say which stored rows belong there.
"""

import copy
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ...checkpoint.quantization import USE_ORIGINAL, Config, is_readable
from ...kernels.reference.matrix import Matrix
from ...layers.expert_stacks import stack_names
from ...layers.experts import Experts
from ...layers.linear import Linear, is_stock_linear, with_hook_of
from ..sizes import QuantizedSizes
from .codes import Codes, as_matrix, join
from .stored import StoredWeights

_ROWS = 1 << 32  # a row's number is its layer's number times this, plus its place in the layer
# transformers would take ModelOpt's codes for weights, and needs code from the hub for MXFP4.
_ONLY_OURS = ("modelopt", "mxfp4")
_LEAST_WIDTH = 0.5  # bytes for each weight


class Share(NamedTuple):
    """One rank's part of a model."""

    rank: int = 0
    num_ranks: int = 1
    dims: Mapping[str, int] = {}  # along which a module's parameters are split, by its path

    def shape(self, path: str, whole: torch.Size) -> list[int]:
        dim = self.dims.get(path)
        return [size // self.num_ranks if i == dim else size for i, size in enumerate(whole)]


WHOLE = Share()


def open_quantized(config: Config, folder: Path, resources: ExitStack) -> StoredWeights | None:
    """None if the checkpoint has floats, or a format that is left to transformers."""
    if not is_readable(config):
        return None
    weights = StoredWeights(config, folder, resources)
    problem = weights.problem()
    if problem and config["quant_method"] in _ONLY_OURS:
        raise ValueError(
            f"its quant_method is {config['quant_method']}, but {problem}; {USE_ORIGINAL}"
        )
    return None if problem else weights


class QuantizedReader:
    def __init__(self, weights: StoredWeights, skeleton: Any, share: Share = WHOLE) -> None:
        """`skeleton` is the whole model on the `meta` device."""
        self._weights = weights
        self._layers = weights.all_layers()
        self._skeleton = skeleton
        self._share = share

    def read(self, size: int, as_floats: bool = False, **arguments: Any) -> Any:
        """As from_pretrained with `output_loading_info`, for weights that take `size` bytes."""
        dtype = arguments["dtype"]
        config = copy.deepcopy(self._skeleton.config)
        config.quantization_config = QuantizedSizes(self._widths(size, dtype)).to_dict()
        tensors = self._weights.others | self._row_numbers()
        model, report = type(self._skeleton).from_pretrained(
            None, config=config, state_dict=tensors, **arguments
        )
        if not as_floats:
            self._put_matrices(model, dtype)
        self._put_floats(model, dtype)
        return model, report

    def _widths(self, size: int, dtype: torch.dtype) -> dict[str, float]:
        """The bytes for each weight, by which transformers spreads the layers over devices."""
        skeleton = self._skeleton
        tables = {skeleton.get_input_embeddings(), skeleton.get_output_embeddings()}
        in_tables = sum(weight.numel() for weight in {table.weight for table in tables})
        width = (size - in_tables * dtype.itemsize) / (skeleton.num_parameters() - in_tables)
        return {
            f"{path}.{name}": dtype.itemsize if module in tables else max(width, _LEAST_WIDTH)
            for path, module in skeleton.named_modules(remove_duplicate=False)
            for name in ("weight", *stack_names(module))
        }

    def _row_numbers(self) -> dict[str, Tensor]:
        """A layer gets [outputs, ranks], so that a split by inputs leaves each rank a column."""
        columns = (
            (number * _ROWS + torch.arange(layer.outputs)).expand(self._share.num_ranks, -1).T
            for number, layer in enumerate(self._layers)
        )
        numbers = {key: next(columns) for key in self._weights.layers}
        for key, stack in self._weights.stacks.items():  # gpt-oss transposes its float stacks
            numbers[key] = torch.stack([next(columns) for _ in stack]).mT
        return numbers

    def _put_matrices(self, model: Any, dtype: torch.dtype) -> None:
        for path, module in list(model.named_modules()):
            names = ("weight",) if is_stock_linear(module) else stack_names(module)
            if not names or not all(self._is_numbers(model, path, name) for name in names):
                continue
            matrices = {name: self._matrices(model, path, name) for name in names}
            new: nn.Module
            if is_stock_linear(module):
                new = Linear(matrices["weight"][0], module.bias, dtype)
            else:
                new = Experts(module, matrices, dtype)
            model.set_submodule(path, with_hook_of(module, new))

    def _put_floats(self, model: Any, dtype: torch.dtype) -> None:
        """Dequantize what is left, such as a router or an embedding, and check every shape."""
        shapes = {key: weight.shape for key, weight in self._skeleton.named_parameters()}
        for key, weight in model.named_parameters():
            if key not in shapes:
                continue
            path, _, name = key.rpartition(".")
            if self._is_numbers(model, path, name):
                floats = torch.stack([x.dense(dtype) for x in self._matrices(model, path, name)])
                floats = floats.mT if _is_transposed(model.get_submodule(path)) else floats
                weight.data = (floats if weight.ndim == 3 else floats[0]).contiguous()
            if [*weight.shape] != self._share.shape(path, shapes[key]):
                raise ValueError(f"{key} does not have the shape that config.json gives it")

    def _is_numbers(self, model: Any, path: str, name: str) -> bool:
        key = f"{path}.{name}".lstrip(".")
        is_integer = model.get_parameter(key).dtype == torch.int64
        return bool(is_integer and self._skeleton.get_parameter(key).is_floating_point())

    def _matrices(self, model: Any, path: str, name: str) -> list[Matrix]:
        """Those whose row numbers are in this parameter: one, or one for each expert."""
        module = model.get_submodule(path)
        numbers = getattr(module, name)
        if numbers.is_meta:
            raise ValueError("quantized weights cannot be offloaded; change --device-map")
        whole = getattr(self._skeleton.get_submodule(path), name)
        shape = self._share.shape(path, whole.shape)
        if _is_transposed(module):
            whole = whole.mT
            shape[-2:] = shape[-1], shape[-2]
            numbers = numbers.mT if numbers.ndim == 3 else numbers
        inputs = slice(None)
        if shape[-1] < whole.shape[-1]:
            inputs = slice(self._share.rank * shape[-1], (self._share.rank + 1) * shape[-1])
        matrices = []
        for rows in numbers[..., 0].reshape(-1, numbers.shape[-2]).cpu():
            layer = self._rows(rows)
            found = [*numbers.shape[:-1], layer.codes.shape[1]]
            expected = [*shape[:-1], whole.shape[-1]]
            if found != expected:
                raise ValueError(f"{path} is {found}, and config.json makes it {expected}")
            matrices.append(as_matrix(layer.inputs(inputs)).to(numbers.device))
        return matrices

    def _rows(self, numbers: Tensor) -> Codes:
        layers, counts = (numbers // _ROWS).unique_consecutive(return_counts=True)
        pieces = zip(layers.tolist(), (numbers % _ROWS).split(counts.tolist()), strict=True)
        config = self._weights.config
        return join([self._layers[layer].read(config).rows(rows) for layer, rows in pieces])


def _is_transposed(module: nn.Module) -> bool:
    """Whether it keeps its floats as [inputs, outputs]."""
    return type(module) is Conv1D or bool(stack_names(module) and module.is_transposed)
