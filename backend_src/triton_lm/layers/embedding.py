"""The token table, whatever the format of its weights."""

from itertools import chain

import torch
from torch import Tensor, nn

from ..kernels.reference.matrix import FloatMatrix, Matrix, frozen


class Embedding(nn.Module):
    """Reads its rows from a Matrix, which a tied output layer can share, and gives `dtype`."""

    def __init__(self, matrix: Matrix, dtype: torch.dtype, scale: Tensor | None = None) -> None:
        """The rows are multiplied by `scale` in its own dtype, as Gemma's are."""
        super().__init__()
        self.matrix = matrix
        self.embed_scale = scale
        # transformers takes a model's dtype and device from its first parameter: usually this.
        device = next(chain(matrix.parameters(), matrix.buffers())).device
        self.dtype_marker = frozen(torch.empty(0, dtype=dtype, device=device))

    @property
    def weight(self) -> Tensor:
        """Some models ask for its device in every step, so codes give an empty tensor."""
        is_floats = isinstance(self.matrix, FloatMatrix)
        return self.matrix.dense(self.dtype_marker.dtype) if is_floats else self.dtype_marker

    def forward(self, ids: Tensor) -> Tensor:
        rows = self.matrix.rows(ids)
        if self.embed_scale is not None:
            rows = rows.to(self.embed_scale.dtype) * self.embed_scale
        return rows.to(self.dtype_marker.dtype)
