"""Converts a model's weights to the format that its matmul kernel reads."""

from typing import Any

import torch
from torch import Tensor, nn

from ..devices.machine import trim_heap
from ..kernels.cpu.matrix import PanelMatrix, narrowest
from ..kernels.reference.matrix import FloatMatrix, Matrix
from ..layers.edits import Edits, submodules
from ..layers.embedding import Embedding
from ..layers.linear import Linear, as_linear, is_linear, with_hook_of
from .loaded import LoadedModel

_ROUNDING = 1e-3  # of the rows' norm; a CPU kernel's int16 explains about 1e-4


def repack(loaded: LoadedModel, edits: Edits) -> None:
    """Each old matrix is freed before the next is converted, so undoing this unpacks them."""
    done = _share_embeddings(loaded, edits)
    for parent, name, module in submodules(loaded.model):
        if is_linear(module) and module not in done and name != "dt_proj":  # Mamba reads that one
            linear = as_linear(module)
            packed = loaded.kernels.matmul(linear.matrix, linear.dtype)
            if packed is linear.matrix:
                continue
            linear.matrix = packed
            setattr(parent, name, with_hook_of(module, linear))
            done.add(linear)
            edits.callback(_unpack, linear)
            trim_heap()


def _unpack(linear: Linear) -> None:
    linear.matrix = linear.matrix.unpack()


def _share_embeddings(loaded: LoadedModel, edits: Edits) -> set[Linear]:
    """Keep a CPU's token table at its stored width, and only once. Returns the tied layers."""
    table = loaded.model.get_input_embeddings()
    is_ours = isinstance(table, Embedding)
    weight: Any = table.matrix.values if is_ours else getattr(table, "weight", None)
    users = [place for place in submodules(loaded.model) if _stores(place[2], weight)]
    tables = [module for _, _, module in users if not is_linear(module)]
    if weight is None or not tables or not weight.is_cpu:
        return set()
    matrix: Matrix
    if len(tables) < len(users):
        matrix = loaded.kernels.matmul(FloatMatrix(weight), loaded.dtype)
        if not isinstance(matrix, PanelMatrix):
            return set()
    elif (stored := narrowest(weight)) != weight.dtype:
        matrix = FloatMatrix(weight.to(stored))
    else:
        return set()
    ids = torch.randint(len(weight), (1, 64), generator=torch.Generator().manual_seed(0))
    replacements: dict[nn.Module, nn.Module] = {}
    for table in tables:
        scale = getattr(table, "embed_scale", None)
        scale = None if scale is None else weight.new_tensor(float(scale))
        replacements[table] = Embedding(matrix, loaded.dtype, scale)
        expected = table(ids)
        got = replacements[table](ids)
        if expected.dtype != got.dtype or (got - expected).norm() > _ROUNDING * expected.norm():
            return set()
    tied = set()
    for parent, name, module in users:
        if module not in replacements:
            replacements[module] = layer = Linear(matrix, module.bias, loaded.dtype)
            tied.add(layer)
        edits.set(parent, name, replacements[module])
    return tied


def _stores(module: nn.Module, weight: Tensor | None) -> bool:
    holds = isinstance(module, nn.Embedding | Embedding) or is_linear(module)
    return holds and any(held is weight for held in module.parameters())
