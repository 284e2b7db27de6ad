"""Weight formats that a CPU multiplies faster than plain torch does."""

import ctypes
from ctypes import c_int64, c_void_p

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from ..reference.matrix import INT8_GROUP, FloatMatrix, Int8Matrix, Matrix, Products
from . import library
from .library import FLOAT_KINDS, RUN, Kernel, Kind, address, call, dense
from .panels import Panels, row_slices

# Of a product's norm. Rounding the activations to bf16 explains 0.002.
_TOLERANCE = 0.01


class _Matrix(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("kind", "inputs", "outputs", "steps", "groups")),
        *((name, c_void_p) for name in ("weights", "scales", "bias")),
    )


class PanelMatrix(Matrix):
    """Weights in the layout of linear.h. Their kind decides the arithmetic of the product."""

    def __init__(self, plain: Matrix, products: Products = "fp32") -> None:
        super().__init__(plain.outputs, plain.inputs)
        scales: Tensor | None  # [outputs, groups]
        if isinstance(plain, Int8Matrix):
            self.kind, self._stored_dtype = Kind.INT8, torch.int8
            scales = plain.scales[..., 0]
            self._weights = self._panels(torch.int8).fill(plain.codes.flatten(1).__getitem__)
        else:
            values = plain.get_parameter("values").detach()
            self._stored_dtype = values.dtype
            self._weights, scales = self._store_floats(values, products)
        groups = 0 if scales is None else scales.shape[1]
        self._scales = None
        if scales is not None:
            self._scales = Panels(self.outputs, groups, torch.float32).fill(scales.__getitem__)
        # As buffers, they count in the model's memory footprint.
        self.panels = nn.Buffer(self._weights.memory)
        self.scales = nn.Buffer(self._scales.memory) if self._scales else None
        sizes = (self.kind, self.inputs, self.outputs, self._weights.steps, groups)
        self._struct = _Matrix(*sizes, address(self.panels), address(self.scales))

    def _store_floats(self, values: Tensor, products: Products) -> tuple[Panels, Tensor | None]:
        """Sets the kind. Returns the weights, and their scales [outputs, 1] if they need any."""
        if products == "bf16" and library.load().instruction_set.has_bf16:
            self.kind = Kind.BF16_PAIRS
            return self._panels(torch.bfloat16).fill(values.__getitem__), None
        if products == "fp32":
            dtype = narrowest(values)
            self.kind = FLOAT_KINDS[dtype]
            return self._panels(dtype).fill(values.__getitem__), None
        self.kind = Kind.INT16
        scales = torch.cat([_int16_scales(values[rows]) for rows in row_slices(*values.shape)])
        codes = self._panels(torch.int16).fill(lambda rows: (values[rows] / scales[rows]).round_())
        return codes, scales

    def _panels(self, dtype: torch.dtype) -> Panels:
        return Panels(self.outputs, self.inputs, dtype, paired=self.kind >= Kind.INT8)

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        wide = dense(x.float(), self.inputs)
        bias = None if bias is None else dense(bias.float(), self.outputs)
        y, rows = wide.new_empty((*x.shape[:-1], self.outputs)), x.numel() // self.inputs
        matrix = ctypes.addressof(self._struct)
        call(Kernel.LINEAR, matrix, address(bias), address(wide), address(y), rows)
        return y.to(x.dtype)

    def rows(self, ids: Tensor) -> Tensor:
        """INT16 has rounded each weight, by at most 1/65,534 of the length of its row."""
        rows = self._weights.read(ids)
        if self._scales and self.kind == Kind.INT16:
            return rows * self._scales.read(ids)
        return rows

    def unpack(self) -> Matrix:
        ids = torch.arange(self.outputs)
        if not (self._scales and self.kind == Kind.INT8):
            return FloatMatrix(self.rows(ids).to(self._stored_dtype))
        scales = self._scales.read(ids)[..., None]
        groups = scales.shape[1]
        codes = pad(self.rows(ids), (0, -self.inputs % INT8_GROUP if groups > 1 else 0))
        return Int8Matrix(codes.unflatten(1, (groups, -1)), scales, self.inputs)


def narrowest(weight: Tensor) -> torch.dtype:
    """A 16-bit dtype if it loses nothing, as when the checkpoint was stored in it."""
    parts = [weight[rows] for rows in row_slices(*weight.shape)]
    for dtype in (torch.bfloat16, torch.float16):
        if weight.itemsize > 2 and all(torch.equal(x.to(dtype).float(), x) for x in parts):
            return dtype
    return weight.dtype


def _int16_scales(rows: Tensor) -> Tensor:
    """[rows, 1]: they give each row's longest run a length of 32767, as linear.h demands."""
    runs = pad(rows.float(), (0, -rows.shape[1] % RUN)).unflatten(1, (-1, RUN))
    longest: Tensor = torch.linalg.vector_norm(runs, dim=2).amax(1, keepdim=True)
    return longest.clamp(min=1e-18) / 32767


def pack(matrix: Matrix, dtype: torch.dtype, products: Products = "fp32") -> Matrix:
    """The product is checked while the old weights still exist, since INT16 rounds them."""
    if not isinstance(matrix, FloatMatrix | Int8Matrix):
        return matrix
    packed = PanelMatrix(matrix, products)
    x = torch.randn(9, matrix.inputs, generator=torch.Generator().manual_seed(0))
    sample = slice(None, None, matrix.outputs // 64 | 1)  # of the outputs
    expected = linear(x, matrix.dense(torch.float32, sample))
    if not (packed(x, None)[:, sample] - expected).norm() <= _TOLERANCE * expected.norm():
        raise ValueError("its product differs from the reference")
    return packed
