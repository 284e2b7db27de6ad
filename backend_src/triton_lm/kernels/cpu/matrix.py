"""Weight formats that a CPU multiplies faster than plain torch does."""

import ctypes
import mmap
from contextlib import suppress
from ctypes import c_int64, c_void_p

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ..reference.matrix import INT8_GROUP, FloatMatrix, Int8Matrix, Matrix
from .library import KINDS, Kernel, address, call, dense

_PANEL = 16  # outputs whose weights lie together


class _Matrix(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("kind", "inputs", "outputs", "groups")),
        *((name, c_void_p) for name in ("weights", "scales", "bias")),
    )


def _narrowest(weight: Tensor) -> Tensor:
    """The weight in 16 bits if that loses nothing, as when the checkpoint was stored so."""
    for dtype in (torch.bfloat16, torch.float16):
        if weight.itemsize > 2 and torch.equal((narrow := weight.to(dtype)).float(), weight):
            return narrow
    return weight


def _to_panels(rows: Tensor) -> Tensor:
    """[outputs, n] -> [panels, n, 16], padded to a multiple of 4 panels."""
    padded: Tensor = pad(rows, (0, 0, 0, -len(rows) % (4 * _PANEL)))
    panels = padded.reshape(-1, _PANEL, rows.shape[1]).transpose(1, 2)
    if rows.dtype == torch.bfloat16:  # interleaved as 0, 8, 1, 9, ..., to widen in one instruction
        panels = panels.unflatten(2, (2, 8)).transpose(2, 3)
    return panels.contiguous()


def _from_panels(panels: Tensor, ids: Tensor) -> Tensor:
    """The rows with these ids, of the matrix that `_to_panels` was given."""
    if panels.dtype == torch.bfloat16:
        panels = panels.transpose(2, 3)
    table = panels.view(*panels.shape[:2], 2, 8).permute(0, 2, 3, 1)
    return table[ids // _PANEL, ids // 8 % 2, ids % 8]


class _Arena:
    """Memory in huge pages, so that a pass over the weights does not miss the TLB every 4 KB."""

    _REGION = 64 << 20

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def copy(self, tensor: Tensor) -> Tensor:
        size = -(-tensor.nbytes // 64) * 64
        if size > len(self._rest):
            region = mmap.mmap(-1, max(size, self._REGION), mmap.MAP_PRIVATE)
            with suppress(OSError):
                region.madvise(mmap.MADV_HUGEPAGE)
            self._rest = torch.frombuffer(region, dtype=torch.uint8)
        place, self._rest = self._rest[: tensor.nbytes], self._rest[size:]
        return place.view(tensor.dtype).view(tensor.shape).copy_(tensor)


_ARENA = _Arena()


class PanelMatrix(Matrix):
    """Floats or int8 codes in the layout of linear.h, whose kernel always sums in fp32."""

    panels: Tensor
    scales: Tensor | None

    def __init__(self, plain: Matrix) -> None:
        super().__init__()
        self.outputs, self.inputs = plain.outputs, plain.inputs
        if isinstance(plain, Int8Matrix):
            stored, groups = plain.codes.flatten(1)[:, : plain.inputs], plain.scales.shape[1]
            scales = _ARENA.copy(_to_panels(plain.scales[..., 0].float()))
        else:
            stored, groups, scales = plain.get_parameter("values"), 0, None
        self._stored_dtype = stored.dtype
        self.register_buffer("panels", _ARENA.copy(_to_panels(_narrowest(stored))))
        self.register_buffer("scales", scales)
        sizes = (KINDS.index(self.panels.dtype), self.inputs, self.outputs, groups)
        self._struct = _Matrix(*sizes, address(self.panels), address(scales))

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        wide = dense(x.float(), self.inputs)
        bias = None if bias is None else dense(bias.float(), self.outputs)
        y, rows = wide.new_empty((*x.shape[:-1], self.outputs)), x.numel() // self.inputs
        matrix = ctypes.addressof(self._struct)
        call(Kernel.LINEAR, matrix, address(bias), address(wide), address(y), rows)
        return y.to(x.dtype)

    def rows(self, ids: Tensor) -> Tensor:
        """These rows as they were stored, so that a tied embedding needs no copy of its own."""
        return _from_panels(self.panels, ids).to(self._stored_dtype)

    def unpack(self) -> Matrix:
        ids = torch.arange(self.outputs)
        if self.scales is None:
            return FloatMatrix(self.rows(ids))
        groups = self.scales.shape[1]
        codes = pad(self.rows(ids), (0, -self.inputs % INT8_GROUP if groups > 1 else 0))
        scales = _from_panels(self.scales, ids)[..., None]
        return Int8Matrix(codes.unflatten(1, (groups, -1)), scales, self.inputs)


class OneDnnMatrix(Matrix):
    """fp32 weights in oneDNN's own layout, for CPUs where our kernels cannot run."""

    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self.outputs, self.inputs = values.shape
        self.values = nn.Buffer(torch.ops.mkldnn._reorder_linear_weight(values.contiguous(), 16))

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        y: Tensor = torch.ops.mkldnn._linear_pointwise(x, self.values, bias, "none", [], "")
        return y

    def unpack(self) -> Matrix:
        return FloatMatrix(self.values.to_dense())


def pack(matrix: Matrix, dtype: torch.dtype) -> Matrix:
    return PanelMatrix(matrix)


def pack_for_onednn(matrix: Matrix, dtype: torch.dtype) -> Matrix:
    fits = isinstance(matrix, FloatMatrix) and matrix.values.dtype == dtype == torch.float32
    usable = fits and torch.backends.mkldnn.is_available()
    return OneDnnMatrix(matrix.dense(dtype)) if usable else matrix
