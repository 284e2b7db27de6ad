"""Random matrices in each of the formats that checkpoints have."""

from typing import NamedTuple

import torch

from triton_lm.kernels.reference.grouped import Code, GroupedMatrix


class Format(NamedTuple):
    code: Code
    group: int  # 0 for a whole row
    scale_dtype: torch.dtype = torch.float32
    has_zeros: bool = False
    has_row_scales: bool = False
    has_order: bool = False


FORMATS = {
    "int4": Format(Code.INT4, 32, torch.bfloat16, has_zeros=True),
    "AWQ": Format(Code.INT4, 128, torch.float16, has_zeros=True),
    "GPTQ with desc_act": Format(Code.INT4, 128, torch.float16, has_order=True),
    "nf4": Format(Code.NF4, 64),
    "bitsandbytes fp4": Format(Code.BNB_FP4, 64),
    "MXFP4": Format(Code.FP4, 32, torch.bfloat16),
    "NVFP4": Format(Code.FP4, 16, torch.bfloat16, has_row_scales=True),
    "FP8": Format(Code.FP8, 0),
    "FP8 in blocks": Format(Code.FP8, 128),
    "E5M2": Format(Code.FP8_E5M2, 0),
    "int8": Format(Code.INT8, 0),
    "int8 with zeros": Format(Code.INT8, 0, has_zeros=True),
}


def random_grouped(name, outputs, inputs, device):
    """Every finite code occurs, and no weight is over 1."""
    form = FORMATS[name]
    group = form.group or inputs
    groups = -(-inputs // group)
    numbers = form.code.numbers
    with torch.device(device):
        codes = torch.randint(
            256, (outputs, groups, group * form.code.bits // 8), dtype=torch.uint8
        )
        if not numbers.isfinite().all():  # without one bit of the exponent, a code is finite
            codes = torch.where(numbers.to(device).isfinite()[codes.int()], codes, codes & 0xBF)
        largest = float(numbers[numbers.isfinite()].abs().max())
        scales = ((torch.rand(outputs, groups) + 0.1) / (3 * largest)).to(form.scale_dtype)
        zeros = torch.randint(-8, 8, scales.shape, dtype=torch.int8) if form.has_zeros else None
        row_scales = torch.rand(outputs) + 0.1 if form.has_row_scales else None
        order = torch.randperm(groups * group).clamp(max=inputs).int() if form.has_order else None
    return GroupedMatrix(form.code, codes, scales, inputs, zeros, row_scales, order)
