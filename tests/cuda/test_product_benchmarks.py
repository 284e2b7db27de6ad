"""gpu-check's rows of products and tiles. Only their timer needs a GPU."""

import pytest

from benchmarks.gpu import products, sweep
from benchmarks.gpu.machine import Workspace
from triton_lm.kernels.cuda import matrix
from triton_lm.kernels.cuda.grouped import Product
from triton_lm.kernels.cuda.tiles import Tiles

pytestmark = pytest.mark.kernel


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.setattr(products, "microseconds", lambda step: len(step()[0]))
    monkeypatch.setattr(products, "TOKENS", (2,))
    monkeypatch.setattr(products, "_EXPERTS", 4)
    monkeypatch.setattr(matrix, "VARIANT_TOKENS", (2,))
    monkeypatch.setattr(matrix, "_EXPERTS_TOKENS", (1,))
    return Workspace(tmp_path, tmp_path / "log", tiny=True)


@pytest.mark.parametrize(
    ("name", "rows"), [("16 bits", 2), ("int8 as served", 2), ("MXFP4 experts", 8)]
)
def test_a_row_times_its_products(workspace, name, rows):
    assert products.ours(workspace, name, name).cells == {"2": rows}


def test_the_sweep_uses_each_tile_and_fails_a_wrong_one(workspace, monkeypatch):
    right = Tiles(16, 64, 256, 4, 3, 2)
    wrong = Tiles(32, 64, 128, 4, 3, 2)
    monkeypatch.setattr(sweep, "CANDIDATES", {2: [right, wrong]})
    real = Product.forward

    def forward(self, x, bias, y, tiles, in_fp8):
        real(self, -x if tiles == wrong else x, bias, y, tiles, in_fp8)

    monkeypatch.setattr(Product, "forward", forward)
    rows = sweep.sweep(workspace, "int4", "int4")
    assert {row.name: row.problems for row in rows} == {
        "int4, 2: as chosen": [],
        "int4, 2: 16 64 256 4 3 2": [],
        "int4, 2: 32 64 128 4 3 2": ["the error is over 0.02"],
    }
