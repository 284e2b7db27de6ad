"""Converts a model's weights to the format that its matmul kernel reads."""

import torch
from torch import nn

from ..devices.machine import trim_heap
from ..kernels.cpu.matrix import PanelMatrix, narrowest
from ..kernels.reference.matrix import FloatMatrix
from ..layers.edits import Edits, submodules
from ..layers.linear import Linear, as_linear, drop_hook, is_linear, with_hook_of
from ..layers.stages import is_offloaded
from ..layers.token_table import find_token_table
from .loaded import LoadedModel

_ROUNDING = 1e-3  # of the rows' norm; a CPU kernel's int16 explains about 1e-4
_READ_DIRECTLY = ("dt_proj", "classifier")  # Mamba and LongCat multiply by these layers' `weight`


def repack(loaded: LoadedModel, edits: Edits) -> None:
    """Each old matrix is freed before the next is converted, so undoing this unpacks them."""
    done = _share_embeddings(loaded, edits)
    for parent, name, module in submodules(loaded.model):
        if is_linear(module) and module not in done and name not in _READ_DIRECTLY:
            if is_offloaded(module):  # its hook fetches the weights as they are stored
                continue
            linear = as_linear(module)
            packed = loaded.kernels.matmul(linear.matrix, linear.dtype)
            if packed is linear.matrix:
                continue
            drop_hook(linear.matrix)
            linear.matrix = packed
            setattr(parent, name, with_hook_of(module, linear))
            done.add(linear)
            edits.callback(_unpack, linear)
            trim_heap()


def _unpack(linear: Linear) -> None:
    linear.matrix = linear.matrix.unpack()


def _share_embeddings(loaded: LoadedModel, edits: Edits) -> set[nn.Module]:
    """Keep a CPU's token table at its stored width, and only once. Returns its new layers."""
    table = find_token_table(loaded.model)
    if table is None or not table.weight.is_cpu:
        return set()
    if table.is_tied:
        matrix = loaded.kernels.matmul(table.matrix, loaded.dtype)
        if not isinstance(matrix, PanelMatrix):
            return set()
    elif table.weight.dtype == torch.float32:
        matrix = FloatMatrix(table.weight.to(narrowest(table.weight)))
    else:
        return set()
    layers = table.layers_on(matrix, loaded.dtype, _ROUNDING)
    for parent, name, layer in layers:
        edits.set(parent, name, layer)
    return {layer for _, _, layer in layers}
