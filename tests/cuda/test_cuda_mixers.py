"""The mixers' CUDA kernels against transformers, with drafts that are taken back."""

import pytest
import torch

from tests.support.cuda import DEVICE, HALVES
from tests.support.mixers import Convolution, Recurrence, check_gated_norms
from triton_lm.kernels.cuda import mixers as cuda

pytestmark = [pytest.mark.kernel, pytest.mark.parametrize("dtype", [torch.float32, *HALVES])]


def tolerance(dtype):
    return max(2e-5, 2 * torch.finfo(dtype).eps)


def test_the_convolution(dtype):
    shape = (144, 4, False) if dtype == torch.float32 else (48, 3, True)
    Convolution(*shape, dtype, DEVICE).check(cuda.convolve, tolerance(dtype))


@pytest.mark.parametrize("is_scan", [False, True], ids=["delta rule", "Mamba 2"])
def test_the_recurrence(dtype, is_scan):
    shape = (2, 4, 24, 16) if dtype == torch.float32 else (1, 1, 16, 32)
    if DEVICE == "cuda":  # enough programs for a race to show
        shape = (16, 32, 128, 128)
    Recurrence(is_scan, *shape, dtype, DEVICE).check(cuda.recur, 2 * tolerance(dtype))


def test_the_gated_norm(dtype):
    check_gated_norms(cuda.gated_norm, dtype, DEVICE, tolerance(dtype))
