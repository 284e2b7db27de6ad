"""Starts a kernel on the GPU that holds its tensors."""

from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


class Gpu(NamedTuple):
    capability: int  # such as 86 for sm_86
    multiprocessors: int

    @property
    def has_large_shared_memory(self) -> bool:
        """Data-centre GPUs give a program 163 KB or more. Others give 99, and sm_75 gives 64."""
        return self.capability == 80 or 90 <= self.capability < 110

    @property
    def dot_uses_tensor_cores(self) -> bool:
        """Before sm_80, `tl.dot` compiles to fp32 multiply-adds. cuBLAS has no such limit."""
        return self.capability >= 80

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89


@cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":  # Triton's interpreter, which runs programs one after another
        return Gpu(86, 4)
    properties = torch.cuda.get_device_properties(device)
    return Gpu(10 * properties.major + properties.minor, properties.multi_processor_count)


def launch(
    kernel: Any, grid: tuple[int, ...], first: Tensor, /, *others: Any, **fixed: Any
) -> None:
    """`fixed` holds the compile-time arguments. Each new set of them compiles a variant."""
    pdl = gpu_of(first.device).capability >= 90
    # Triton launches on the current device, and accelerate's hooks do not switch it.
    with torch.cuda.device(first.device) if first.is_cuda else nullcontext():
        kernel[grid](first, *others, **fixed, PDL=pdl, launch_pdl=pdl)


@triton.jit
def wait_for_inputs(PDL: tl.constexpr) -> None:
    """A kernel must do this before it writes, or reads what another kernel has written.

    From sm_90 on, a kernel may start while the one before it still runs (programmatic dependent
    launch, or PDL). That hides the gap between two kernels, which is most of a small kernel's time.
    """
    if PDL:
        gdc_launch_dependents()
        gdc_wait()


def unit_stride(x: Tensor) -> Tensor:
    """The same values, with neighbours along the last dimension adjacent in memory."""
    return x if x.stride(-1) == 1 else x.contiguous()
