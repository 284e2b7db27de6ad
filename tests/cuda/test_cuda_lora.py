"""The CUDA kernels for LoRAs against the definition, on sizes that fill no tile."""

import pytest
import torch
from torch.testing import assert_close

from tests.support.cuda import DEVICE, HALVES
from tests.support.loras import Case
from triton_lm.kernels.cuda.lora import MOST_TOKENS, add_lora

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize("shape", [(1100, 300, 7), (24, 7, 1), (64, 64, MOST_TOKENS + 1)])
def test_each_token_gets_its_own_lora(dtype, shape):
    case, tolerance = Case(*shape, dtype, dtype), max(1e-5, 8 * torch.finfo(dtype).eps)
    assert_close(case.run(add_lora, DEVICE), case.expected(), atol=tolerance, rtol=tolerance)
