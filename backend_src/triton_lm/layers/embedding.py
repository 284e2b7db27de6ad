"""The token table, whatever the format of its weights."""

import torch
from torch import Tensor, nn

from ..kernels.reference.matrix import Matrix, frozen


class Embedding(nn.Module):
    """Reads its rows from a Matrix, which a tied output layer can share, and gives `dtype`."""

    def __init__(self, matrix: Matrix, dtype: torch.dtype, scale: Tensor | None = None) -> None:
        """The rows are multiplied by `scale` in its own dtype, as Gemma's are."""
        super().__init__()
        self.matrix = matrix
        self._scale = scale
        # transformers takes a model's dtype from its first parameter, which is usually here.
        self.dtype_marker = frozen(torch.empty(0, dtype=dtype))

    @property
    def weight(self) -> Tensor:
        return self.matrix.dense(self.dtype_marker.dtype)

    def forward(self, ids: Tensor) -> Tensor:
        rows = self.matrix.rows(ids)
        if self._scale is not None:
            rows = rows.to(self._scale.dtype) * self._scale
        return rows.to(self.dtype_marker.dtype)
