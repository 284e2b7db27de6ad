"""The weight format of everything in 4 bits or in FP8: codes, in groups that share a scale."""

from enum import Enum
from functools import cache

import torch
from torch import Tensor, nn

from .matrix import ALL_ROWS, Matrix, frozen

# QLoRA's quantiles of the normal distribution (Dettmers et al., 2023, appendix E).
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # the top bit of a code is its sign
_BNB_FP4 = (0, 0.0625, 8, 12, 4, 6, 2, 3)  # likewise


class Code(Enum):
    """How the bits of one weight become a number."""

    INT4 = "int4"  # the code minus 8
    NF4 = "nf4"
    FP4 = "fp4"  # E2M1, as in MXFP4 and NVFP4
    BNB_FP4 = "bnb-fp4"  # bitsandbytes' own, which is not E2M1
    INT8 = "int8"
    FP8 = "fp8"  # E4M3
    FP8_E5M2 = "fp8-e5m2"

    @property
    def bits(self) -> int:
        return 4 if self in (Code.INT4, Code.NF4, Code.FP4, Code.BNB_FP4) else 8

    @property
    def numbers(self) -> Tensor:
        """fp32 [2 ** bits]: the number that each code stands for."""
        every_byte = torch.arange(256, dtype=torch.uint8)
        return {
            Code.INT4: torch.arange(-8, 8),
            Code.NF4: torch.tensor(_NF4),
            Code.FP4: torch.cat([torch.tensor(_E2M1), -torch.tensor(_E2M1)]),
            Code.BNB_FP4: torch.cat([torch.tensor(_BNB_FP4), -torch.tensor(_BNB_FP4)]),
            Code.INT8: every_byte.view(torch.int8),
            Code.FP8: every_byte.view(torch.float8_e4m3fn),
            Code.FP8_E5M2: every_byte.view(torch.float8_e5m2),
        }[self].float()


def pack_nibbles(codes: Tensor) -> Tensor:
    """uint8 [..., 2n] -> [..., n]: two neighbours in each byte, the first in its low bits."""
    return codes[..., 0::2] | codes[..., 1::2] << 4


def unpack_nibbles(data: Tensor) -> Tensor:
    return torch.stack([data & 15, data >> 4], -1).flatten(-2)


class GroupedMatrix(Matrix):
    """Each weight is (its code's number - its group's zero) * its group's scale * its row's scale.

    A row's codes lie in *columns*, and a group is a run of neighbouring columns. Without `order`,
    column i belongs to input i, and any columns after the last input are ignored.
    """

    def __init__(
        self,
        code: Code,
        codes: Tensor,
        scales: Tensor,
        inputs: int,
        zeros: Tensor | None = None,
        row_scales: Tensor | None = None,
        order: Tensor | None = None,
    ) -> None:
        """
        codes:      uint8 [outputs, groups, bytes in a group]; 4-bit codes as from `pack_nibbles`
        scales:     [outputs, groups], in fp32, fp16 or bf16
        zeros:      int8 [outputs, groups], for integer codes that are not symmetric
        row_scales: fp32 [outputs], where a format has a second level of scales, as NVFP4 does
        order:      int32 [columns], the input of each column, where a group's inputs are not
                    neighbours. A column that only fills its group has the input `inputs`.
        """
        super().__init__(len(codes), inputs)
        self.code = code
        self.group = codes.shape[2] * 8 // code.bits
        self.columns = codes.shape[1] * self.group
        self.codes = frozen(codes)
        self.scales = frozen(scales)
        self.zeros = None if zeros is None else frozen(zeros)
        self.row_scales = None if row_scales is None else frozen(row_scales)
        self.order = None if order is None else nn.Buffer(order)

    def dense(self, dtype: torch.dtype, rows: slice = ALL_ROWS) -> Tensor:
        codes = self.codes[rows]
        numbers = _numbers_by_byte(self.code, codes.device)
        weights = numbers.index_select(0, codes.flatten().int()).view(torch.float32)
        weights = weights.view(len(codes), -1, self.group)
        if self.zeros is not None:
            weights -= self.zeros[rows, :, None]
        scales = self.scales[rows].float()
        if self.row_scales is not None:
            scales = scales * self.row_scales[rows, None]
        weights = weights.mul_(scales[..., None]).flatten(1).to(dtype)
        if self.order is None:
            return weights[:, : self.inputs]
        by_input = weights.new_empty((len(codes), self.inputs + 1))  # the last takes the filling
        return by_input.index_copy_(1, self.order.long(), weights)[:, :-1]

    def layout(self) -> object:
        order = None if self.order is None else self.order.cpu().numpy().tobytes()
        return super().layout(), self.code, order

    def with_rows(self, tensors: dict[str, Tensor]) -> Matrix:
        return GroupedMatrix(self.code, inputs=self.inputs, order=self.order, **tensors)


@cache
def _numbers_by_byte(code: Code, device: torch.device) -> Tensor:
    """[256]. Where a byte holds two codes, one int64 holds both floats, so one lookup gets them."""
    if code.bits == 8:
        return code.numbers.to(device)
    pairs = unpack_nibbles(torch.arange(256, dtype=torch.uint8))
    return code.numbers[pairs.long()].view(torch.int64).to(device)
