"""Weight formats that a CPU multiplies faster than plain torch does."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ..reference.grouped import GroupedMatrix
from ..reference.matrix import FloatMatrix, Int8Matrix, Matrix, Products
from . import library
from .codes import CodedMatrix, has_kernel
from .library import FLOAT_KINDS, RUN, Kind, address
from .panels import Panels, row_slices
from .product import KernelMatrix, MatrixStruct, longest_runs

# Of a product's norm. Rounding the activations to bf16 explains 0.002.
_TOLERANCE = 0.01


class PanelMatrix(KernelMatrix):
    """Weights in the layout of tile.h. Their kind decides the arithmetic of the product."""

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
        self.struct = MatrixStruct(
            kind=self.kind,
            inputs=self.inputs,
            outputs=self.outputs,
            steps=self._weights.steps,
            groups=groups,
            weights=address(self.panels),
            scales=address(self.scales),
            columns=self.inputs,
        )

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
        parts = row_slices(*values.shape)
        scales = torch.cat([longest_runs(values[rows]) for rows in parts]) / 32767
        codes = self._panels(torch.int16).fill(lambda rows: (values[rows] / scales[rows]).round_())
        return codes, scales

    def _panels(self, dtype: torch.dtype) -> Panels:
        if self.kind >= Kind.INT8:
            return Panels(self.outputs, -(-self.inputs // RUN) * RUN, dtype, paired=True)
        # bf16 widens by a shift and a mask if neighbours belong to different vectors.
        return Panels(self.outputs, self.inputs, dtype, interleaved=int(self.kind == Kind.BF16))

    def rows(self, ids: Tensor) -> Tensor:
        """INT16 has rounded each weight, by at most 1/65,534 of the length of its row."""
        rows = self._weights.read(ids)
        if self._scales:
            scales = self._scales.read(ids)[..., None]
            rows = (rows.unflatten(-1, (scales.shape[-2], -1)) * scales).flatten(-2)
        return rows[..., : self.inputs]

    def unpack(self) -> Matrix:
        ids = torch.arange(self.outputs)
        if not (self._scales and self.kind == Kind.INT8):
            return FloatMatrix(self.rows(ids).to(self._stored_dtype))
        scales = self._scales.read(ids)[..., None]
        groups = scales.shape[1]
        codes = self._weights.read(ids)[:, : self.inputs if groups == 1 else None]
        return Int8Matrix(codes.unflatten(1, (groups, -1)), scales, self.inputs)


def narrowest(weight: Tensor) -> torch.dtype:
    """A 16-bit dtype if it loses nothing, as when the checkpoint was stored in it."""
    parts = [weight[rows] for rows in row_slices(*weight.shape)]
    for dtype in (torch.bfloat16, torch.float16):
        if weight.itemsize > 2 and all(torch.equal(x.to(dtype).float(), x) for x in parts):
            return dtype
    return weight.dtype


def pack(matrix: Matrix, dtype: torch.dtype, products: Products = "fp32") -> Matrix:
    """The product is checked while the old weights still exist, since INT16 rounds them."""
    packed: Matrix
    if isinstance(matrix, FloatMatrix | Int8Matrix):
        packed = PanelMatrix(matrix, products)
    elif isinstance(matrix, GroupedMatrix) and has_kernel(matrix):
        packed = CodedMatrix(matrix)
    else:
        return matrix
    x = torch.randn(9, matrix.inputs, generator=torch.Generator().manual_seed(0))
    sample = slice(None, None, matrix.outputs // 64 | 1)  # of the outputs
    expected = linear(x, matrix.dense(torch.float32, sample))
    for rows in (1, len(x)):  # few rows and many take different ways
        error = packed(x[:rows], None)[:, sample] - expected[:rows]
        if not error.norm() <= _TOLERANCE * expected.norm() * (rows / len(x)) ** 0.5:
            raise ValueError("its product differs from the reference")
    return packed
