"""The CPU's attention within whole texts, beside torch on each text alone."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.support.instruction_sets import running_on
from triton_lm.executor.pooling.texts import Texts
from triton_lm.kernels.cpu.full_attention import kernel_for_texts
from triton_lm.kernels.cpu.instruction_sets import usable
from triton_lm.kernels.paged import AttentionLayer, PackedBatch

LENGTHS = [101, 1, 33, 6]


@pytest.mark.parametrize("which", [0, -1], ids=["widest", "narrowest"])
@pytest.mark.parametrize("allows_bf16", [False, True])
def test_each_text_sees_only_itself(which, allows_bf16, several_threads):
    layout = Texts.of([[0] * length for length in LENGTHS]).layout
    batch = PackedBatch(layout, torch.from_numpy(layout.flatten()))
    columns = torch.randn(1, sum(LENGTHS), 8, 20, generator=torch.Generator().manual_seed(0))
    columns[:, : LENGTHS[0] - 1, -1] = torch.nan  # in the buffers that the later texts reuse
    q, k, v = columns.transpose(1, 2).split([4, 2, 2], 1)
    layer = AttentionLayer(q, k, v, scale=0.2)
    layer.is_two_way = True
    with running_on(usable()[which]):
        got = kernel_for_texts(None, allows_bf16, layer)(q, k, v, layer, batch)
    texts = zip(*(x.split(LENGTHS, 2) for x in (q, k, v)), strict=True)
    parts = [scaled_dot_product_attention(*text, scale=0.2, enable_gqa=True) for text in texts]
    expected = torch.cat(parts, 2).transpose(1, 2)
    tolerance = 0.04 if allows_bf16 else 1e-5
    torch.testing.assert_close(got, expected, atol=tolerance, rtol=0, equal_nan=True)
