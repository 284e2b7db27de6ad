"""A whole vision-language class on `meta`: its wrapper must not cost the text its graphs."""

from functools import partial

import pytest
import torch

from tests.cuda.test_meta_device import META, Operations, on_meta  # noqa: F401
from tests.support.cuda import recorded_launches
from tests.support.steps import chunk, packed
from tests.support.vision import save_vision
from triton_lm.devices.recorder import host_reads
from triton_lm.layers.edits import Edits


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_a_decode_step_reads_nothing_back(family, tmp_path, on_meta, monkeypatch):  # noqa: F811
    # Weights on `meta` would count as offloaded.
    monkeypatch.setattr("triton_lm.executor.runners.hybrid.has_kernels", lambda mixer: True)
    runner = on_meta(save_vision(tmp_path, family), "bf16")
    assert runner.loaded.vision
    forward = partial(runner.call_model, packed([chunk(20, 21, 1, [0, 1])], META, 4, 8))
    with torch.no_grad(), Edits() as edits, recorded_launches():
        if family == "qwen3_5":
            assert runner.pack_mixers(8, edits)
        with Operations() as operations:
            forward()
        assert not operations.on_cpu
        assert not host_reads(forward)
