"""A vision tower's attention and its pieces, beside torch on the whole input."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from transformers.modeling_outputs import BaseModelOutput

from tests.support.instruction_sets import running_on
from triton_lm.executor.vision import attention, pieces
from triton_lm.kernels.cpu.instruction_sets import usable
from triton_lm.layers.edits import Edits
from triton_lm.loading.findings import Findings

TWO_WAY = SimpleNamespace(is_causal=False)


def require_like_torch(tokens, size, mask=None, allows_bf16=False, module=TWO_WAY):
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(2, tokens, 3, 3, size, generator=generator).permute(2, 0, 3, 1, 4)
    got, _ = attention.tower_attention(allows_bf16, module, q, k, v, mask, scaling=0.2)
    expected = scaled_dot_product_attention(q, k, v, mask, is_causal=module.is_causal, scale=0.2)
    torch.testing.assert_close(
        got, expected.transpose(1, 2), atol=0.04 if allows_bf16 else 1e-5, rtol=0
    )


@pytest.mark.parametrize("allows_bf16", [False, True])
@pytest.mark.parametrize(("tokens", "size"), [(1, 8), (33, 5), (97, 72), (200, 64)])
def test_attention_of_any_shape(tokens, size, allows_bf16):
    require_like_torch(tokens, size, allows_bf16=allows_bf16)


def test_attention_on_the_narrowest_instruction_set():
    with running_on(usable()[-1]):
        require_like_torch(101, 20)


@pytest.mark.parametrize("most_scores", [700, 5000])
def test_attention_in_parts(monkeypatch, most_scores):
    monkeypatch.setattr(attention, "_MOST_SCORES", most_scores)
    require_like_torch(50, 16)


def test_attention_with_masks():
    places = torch.arange(40)
    padding = torch.stack([places % 3 > 0, places >= 0])[:, None, None].expand(2, 1, 40, 40)
    two_images = (places[:, None] // 25 == places // 25)[None, None]
    for mask in (padding, two_images):
        require_like_torch(40, 16, mask)
        require_like_torch(40, 16, torch.where(mask, 0, torch.finfo().min))
        require_like_torch(40, 16, torch.where(mask, 0, -1.0))
    require_like_torch(40, 16, module=SimpleNamespace(is_causal=True))


class Tiles(nn.Module):
    def __init__(self):
        super().__init__()
        self.batches = []

    def forward(self, pixel_values, offsets):
        self.batches.append(len(pixel_values))
        states = pixel_values.flatten(2) + offsets
        return BaseModelOutput(states, hidden_states=(states * 2, states))


def test_tiles_go_one_at_a_time():
    model = Tiles()
    pixels = torch.randn(3, 2, 2, 2)
    offsets = torch.randn(3, 1, 4)
    expected = model(pixels, offsets=offsets)
    with Edits() as edits:
        pieces.split_tiles(SimpleNamespace(model=nn.ModuleList([model])), edits)
        torch.testing.assert_close(model(pixels, offsets=offsets), expected)
    assert model.batches == [3, 1, 1, 1]


def test_only_an_mlp_whose_rows_are_independent_is_split(monkeypatch):
    monkeypatch.setattr(pieces, "_MLP_ROWS", 4)
    x = torch.randn(1, 10, 8)
    for last, rows in ((nn.GELU(), [4, 4, 2]), (nn.Softmax(1), [10])):
        model = nn.ModuleDict({"mlp": nn.Sequential(nn.Linear(8, 8), last)})
        expected = model.mlp(x)
        with Edits() as edits:
            tower = SimpleNamespace(model=model, device="cpu", dtype=x.dtype, findings=Findings())
            pieces.split_mlps(tower, edits)
            seen = []
            last.register_forward_pre_hook(lambda _, args, seen=seen: seen.append(args[0].shape[1]))
            torch.testing.assert_close(model.mlp(x), expected)
        assert seen == rows
