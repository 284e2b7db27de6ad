"""The CUDA kernels run on the GPU if there is one, and otherwise in Triton's interpreter."""

from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from triton.runtime.jit import KernelInterface

from triton_lm.kernels.cuda import attention, codes, grouped, int8, launch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HALVES = [torch.float16]
if DEVICE == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
    HALVES.append(torch.bfloat16)  # the interpreter gets bf16 wrong
H100 = launch.Gpu(90, 132)
ADA = launch.Gpu(89, 4)
T4 = launch.Gpu(75, 40)


class Launch(NamedTuple):
    kernel: Any
    args: tuple
    fixed: dict

    @property
    def variant(self):
        """What Triton compiles anew for, by its rules: None, a 1, and multiples of 16."""
        options = getattr(self.kernel, "kwargs", None) or vars(self.kernel)
        traits = []
        for name, x in zip(self.kernel.arg_names, self.args, strict=False):
            if isinstance(x, float) or name in (options["do_not_specialize"] or ()):
                traits.append(None)
            elif isinstance(x, torch.Tensor):
                traits.append((x.dtype, x.storage_offset() * x.itemsize % 16 == 0))
            else:
                traits.append(x if x in (None, 1) else f"{x % 16 == 0}")
        return self.kernel.fn.__name__, *traits, *self.fixed.items()


@contextmanager
def as_on(gpu):
    """Inside, kernels and their tiles are chosen as on this GPU."""
    with ExitStack() as stack:
        for module in (attention, codes, grouped, int8, launch):
            stack.enter_context(patch.object(module, "gpu_of", lambda device: gpu))
        yield


@contextmanager
def interpreted_as(gpu):
    """With that card's layouts and tiles, but no dependent launch. A real card stays itself."""
    with ExitStack() as stack:
        if DEVICE == "cpu":
            stack.enter_context(as_on(gpu))
            stack.enter_context(patch.object(launch, "gpu_of", lambda device: ADA))
        yield


@contextmanager
def recorded_launches(gpu=H100):
    """Inside, kernels are launched as on this GPU, but only noted down."""
    launches = []

    def note(kernel, grid):
        return lambda *args, **fixed: launches.append(Launch(kernel, args, fixed))

    with as_on(gpu), patch.object(KernelInterface, "__getitem__", note):
        yield launches
