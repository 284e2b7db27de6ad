"""The weight format of checkpoints that were published in 4 bits or in FP8."""

import torch
from torch import Tensor, nn

from .matrix import ALL_ROWS, Matrix, frozen


class GroupedMatrix(Matrix):
    """Each weight is (code - zero) * scale, where a group of inputs shares a zero and a scale.

    No kernel reads this format, so each product first converts the weights to floats.
    """

    def __init__(
        self,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        inputs: int,
        columns: Tensor | None = None,
    ) -> None:
        """`codes` is [outputs, groups, group size]; `scales` and `zeros` are [outputs, groups, 1].

        Codes are int8, FP8, or uint8 values below 16, which are stored two to a byte. `columns`
        says where each input's code is, if the groups are not runs of neighbouring inputs.
        """
        super().__init__(len(codes), inputs)
        if codes.dtype == torch.uint8:
            low, high = codes.chunk(2, -1)
            codes = low | high << 4
        self.codes = frozen(codes)
        self.scales = frozen(scales)
        self.zeros = None if zeros is None else frozen(zeros)
        self.columns = None if columns is None else nn.Buffer(columns)

    def dense(self, dtype: torch.dtype, rows: slice = ALL_ROWS) -> Tensor:
        codes = self.codes[rows]
        if codes.dtype == torch.uint8:
            codes = torch.cat([codes & 15, codes >> 4], -1)
        values = codes.to(dtype)
        if self.zeros is not None:
            values -= self.zeros[rows]
        values = values.mul_(self.scales[rows]).flatten(1)
        return values[:, : self.inputs] if self.columns is None else values[:, self.columns]
