"""The benchmark of `make gpu-check`, with tiny shapes so that it runs anywhere."""

from benchmarks import gpu


def test_every_shape_and_precision_gets_a_figure(capsys):
    assert gpu.main(["--tiny"]) == 0
    rows = [line for line in capsys.readouterr().out.splitlines() if "tokens/s" in line]
    for system in ("triton-lm", "transformers generate"):
        assert sum(system in row for row in rows) == len(gpu.TINY) * len(gpu.DTYPES)
    assert any("transformers batching" in row for row in rows)
