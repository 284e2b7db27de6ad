"""The references and the CPU kernels of sparse attention, against their definitions."""

import pytest
import torch

from tests.support.sparse import ATTENTIONS, check_attend, check_choose
from tests.unit.test_cpu_kernels import vectors  # noqa: F401
from triton_lm.kernels.cpu import sparse as cpu
from triton_lm.kernels.reference import sparse as reference

pytestmark = [
    pytest.mark.usefixtures("several_threads", "vectors"),
    pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16]),
    pytest.mark.parametrize("kernels", [reference, cpu], ids=["reference", "C"]),
]


@pytest.mark.parametrize(("heads", "rate"), [(5, 1), (20, 4)])
def test_the_best_keys_are_chosen_and_the_earliest_of_equal_ones(kernels, dtype, heads, rate):
    check_choose(kernels.choose, dtype, "cpu", heads, rate=rate)


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_over_spans_is_one_softmax(kernels, dtype, name):
    check_attend(kernels.attend, name, dtype, "cpu")
