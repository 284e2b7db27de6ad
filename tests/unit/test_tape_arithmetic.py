"""A tape replays sums, products and copies in C, with torch's own results."""

import pytest
import torch

from triton_lm.kernels.cpu import library, tape

pytestmark = pytest.mark.skipif(library.load() is None, reason="needs gcc and AVX2")
IN_C = {
    "a sum": lambda x, row: x + x,
    "columns and a row": lambda x, row: x[..., 3:10] + row,
    "transposes": lambda x, row: x.mT[:, :7] * x.mT[:, 7:14],
    "numbers": lambda x, row: -(x * 0.1 + 2),
    "copies": lambda x, row: torch.cat([x[..., 2:20].unflatten(2, (3, 6)).contiguous()], 1),
}
IN_TORCH = {
    "a scaled sum": lambda x, row: torch.add(x, x, alpha=2),
    "a column": lambda x, row: x * x[..., :1],
    "every other number": lambda x, row: -x[..., ::2][..., :5],
    "a real join": lambda x, row: torch.cat([x, x], 1),
    "a join with nothing": lambda x, row: torch.cat([x[:, :0], x], 1),
    "doubles": lambda x, row: x.double() + x,
    "activations": lambda x, row: torch.nn.functional.softplus(x.sigmoid().exp(), 2),
}


@pytest.mark.parametrize("name", IN_C | IN_TORCH)
def test_a_replay_gives_the_same_bits_for_new_inputs(name):
    x, row, formula = torch.randn(1, 5, 21), torch.randn(7), (IN_C | IN_TORCH)[name]
    replay = tape.record(lambda: formula(x, row), tape.Workspace())
    x.normal_()
    row.normal_()
    with torch.profiler.profile() as profile:
        got = replay()
    assert torch.equal(got, formula(x, row))
    assert any(event.name.startswith("aten::") for event in profile.events()) == (name in IN_TORCH)
