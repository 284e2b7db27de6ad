"""What the CPU kernels' weight formats share: the struct that describes one, and the call."""

import ctypes
from ctypes import c_int64, c_void_p

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..reference.matrix import Matrix
from .library import RUN, Kernel, address, call, dense


class MatrixStruct(ctypes.Structure):
    """Matrix in tile.h."""

    _fields_ = (
        *((name, c_int64) for name in ("kind", "inputs", "outputs", "steps", "groups")),
        *((name, c_void_p) for name in ("weights", "scales", "bias")),
        ("columns", c_int64),
        ("order", c_void_p),
        *((name, c_int64) for name in ("span_bits", "spans")),
        *((name, c_void_p) for name in ("factors", "table")),
    )


class KernelMatrix(Matrix):
    """A subclass fills the struct, and keeps the memory that it points to."""

    struct: MatrixStruct

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        wide = dense(x.float(), self.inputs)
        bias = None if bias is None else dense(bias.float(), self.outputs)
        y = wide.new_empty((*x.shape[:-1], self.outputs))
        rows = x.numel() // self.inputs
        matrix = ctypes.addressof(self.struct)
        call(Kernel.LINEAR, matrix, address(bias), address(wide), address(y), rows)
        return y.to(x.dtype)


def longest_runs(rows: Tensor) -> Tensor:
    """[rows, 1]: the length of each row's longest run. In int16, tile.h allows 32767."""
    runs = pad(rows.float(), (0, -rows.shape[1] % RUN)).unflatten(1, (-1, RUN))
    longest: Tensor = torch.linalg.vector_norm(runs, dim=2).amax(1, keepdim=True)
    return longest.clamp(min=1e-18)
