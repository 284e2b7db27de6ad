"""Converts a model's weights to the format that its matmul kernel reads."""

import torch
from torch import Tensor, nn

from ..kernels.cpu.matrix import PanelMatrix
from ..kernels.reference.matrix import FloatMatrix
from .edits import Edits, submodules
from .linear import Linear, as_linear, is_linear, with_hook_of
from .loaded import LoadedModel


class PanelEmbedding(nn.Module):
    """Reads its rows from a kernel's matrix, which a tied output layer can share."""

    def __init__(self, matrix: PanelMatrix, scale: Tensor, dtype: torch.dtype) -> None:
        """The rows are multiplied by `scale` in their stored dtype, as Gemma's are."""
        super().__init__()
        self.matrix, self._scale = matrix, None if scale == 1 else scale
        self.weight = matrix.dense(dtype)

    def forward(self, ids: Tensor) -> Tensor:
        rows = self.matrix.rows(ids)
        return (rows if self._scale is None else rows * self._scale).to(self.weight.dtype)


def repack(loaded: LoadedModel, edits: Edits) -> None:
    """Each old matrix is freed before the next is converted, so undoing this unpacks them."""
    done = _share_embeddings(loaded, edits)
    for parent, name, module in submodules(loaded.model):
        if is_linear(module) and module not in done and name != "dt_proj":  # Mamba reads that one
            linear = as_linear(module)
            if (packed := loaded.kernels.matmul(linear.matrix, linear.dtype)) is linear.matrix:
                continue
            linear.matrix = packed
            setattr(parent, name, with_hook_of(module, linear))
            done.add(linear)
            edits.callback(_unpack, linear)


def _unpack(linear: Linear) -> None:
    linear.matrix = linear.matrix.unpack()


def _share_embeddings(loaded: LoadedModel, edits: Edits) -> set[Linear]:
    """Keep the token table at its stored width, and only once. Returns the layers that share it."""
    weight = getattr(loaded.model.get_input_embeddings(), "weight", None)
    users = [each for each in submodules(loaded.model) if _stores(each[2], weight)]
    tables = [module for _, _, module in users if isinstance(module, nn.Embedding)]
    if weight is None or not tables:
        return set()
    matrix = loaded.kernels.matmul(FloatMatrix(weight), loaded.dtype)
    if not isinstance(matrix, PanelMatrix):
        return set()
    ids = torch.randint(len(weight), (1, 64), generator=torch.Generator().manual_seed(0))
    replacements: dict[nn.Module, nn.Module] = {}
    for table in tables:
        scale = weight.new_tensor(float(getattr(table, "embed_scale", 1)))
        replacements[table] = PanelEmbedding(matrix, scale, loaded.dtype)
        expected, got = table(ids), replacements[table](ids)
        if expected.dtype != got.dtype or not torch.equal(expected, got):
            return set()
    for parent, name, module in users:
        new = replacements.get(module) or Linear(matrix, module.bias, loaded.dtype)
        edits.set(parent, name, new)
    return {
        layer for parent, name, _ in users if isinstance(layer := getattr(parent, name), Linear)
    }


def _stores(module: nn.Module, weight: Tensor | None) -> bool:
    holds = isinstance(module, nn.Embedding) or is_linear(module)
    return holds and any(each is weight for each in module.parameters())
