"""The mixers' reference and CPU kernels against transformers, with drafts that are taken back."""

import pytest
import torch

from tests.support.instruction_sets import AVX2, running_on
from tests.support.mixers import Convolution, Recurrence, check_gated_norms
from triton_lm.executor.runners.packed_mixers import StatePool
from triton_lm.kernels.cpu import library
from triton_lm.kernels.cpu import mixers as cpu
from triton_lm.kernels.cpu.instruction_sets import INSTRUCTION_SETS
from triton_lm.kernels.reference import mixers as reference

pytestmark = pytest.mark.usefixtures("several_threads")


@pytest.fixture(params=[None, AVX2, INSTRUCTION_SETS[0]], ids=["torch", "256 bits", "512 bits"])
def kernels(request):
    if request.param is None:
        yield reference
        return
    if library.load() is None:
        pytest.skip("needs gcc and AVX2")
    with running_on(request.param):
        yield cpu


@pytest.mark.parametrize("shape", [(48, 3, True), (1040, 4, False)])
def test_the_convolution(kernels, shape):
    Convolution(*shape).check(kernels.convolve)


@pytest.mark.parametrize("shape", [(1, 1, 8, 16), (2, 6, 40, 48)])
@pytest.mark.parametrize("is_scan", [False, True], ids=["delta rule", "Mamba 2"])
def test_the_recurrence(kernels, is_scan, shape):
    Recurrence(is_scan, *shape, torch.float32).check(kernels.recur)


def test_the_gated_norm(kernels):
    check_gated_norms(kernels.gated_norm)


def test_a_slot_can_be_both_a_source_and_a_target_of_copies():
    pool, layer = StatePool(3, 0), Convolution(16, 2, True).layer
    pool.add(layer)
    pool.allocate(3)
    layer.inputs[:] = torch.arange(3.0)[:, None, None]
    pool.copy([0, 1, 1], [1, 0, 2])
    assert layer.inputs[:, 0, 0].tolist() == [1, 0, 1]
