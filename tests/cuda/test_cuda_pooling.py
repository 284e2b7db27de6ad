"""Models that pool, on the CUDA kernels: in the interpreter, and on torch's `meta` device."""

import numpy as np
import pytest
import torch
from transformers import AutoModel

from tests.cuda.test_meta_device import META
from tests.engine.test_pooling_engine import HEAD, LOCAL, save, start, stock, vectors  # noqa: F401
from tests.support.cuda import DEVICE, recorded_launches
from tests.support.platforms import change_platform, load_as_on_a_gpu
from triton_lm.executor.pooling.fast_paths import compile_attention
from triton_lm.executor.pooling.texts import Texts
from triton_lm.kernels import table


@pytest.mark.kernel
def test_the_kernels_give_the_stock_vectors(tmp_path, start, monkeypatch):  # noqa: F811
    save(tmp_path, "modernbert", num_hidden_layers=2, num_attention_heads=1, **LOCAL)
    if DEVICE == "cpu":  # the check at load would take the interpreter too long
        change_platform(monkeypatch, "cpu", kernels=lambda *_: {})
    core = start(tmp_path, "embed", precision="fp32")
    vars(core.executor.loaded.kernels).update(table.cuda_kernels())
    prompts = [list(range(4, 15)), [7, 8]]
    expected = stock(AutoModel.from_pretrained(tmp_path), prompts)
    np.testing.assert_allclose(vectors(core, prompts), expected, atol=1e-4)


@pytest.mark.parametrize(("model_type", "auto"), [("bert", HEAD), ("qwen3", AutoModel)])
def test_a_step_reads_nothing_on_the_host_and_compiles_nothing(
    model_type,
    auto,
    tmp_path,
    start,  # noqa: F811
    monkeypatch,
):
    load_as_on_a_gpu(monkeypatch)
    save(tmp_path, model_type, auto)
    core = start(tmp_path, "classify" if auto is HEAD else "embed", device_map="cpu")
    loaded, runner = core.executor.loaded, core.executor.runner
    loaded.model.to(META)
    loaded.device = META
    for layer in runner.attention.layers:
        layer.device = META
        layer.place(layer.memory.to(META))
    vars(loaded.kernels).update(table.cuda_kernels())
    with torch.no_grad(), recorded_launches() as launches:
        compile_attention(loaded, runner)
        compiled = {launch.variant for launch in launches}
        for lengths in ([1], [1, 1, 1], [2], [5, 16, 11], [33, 1], [64]):
            result = runner.run(Texts.of([[5] * length for length in lengths])).vectors
            assert (result.device, len(result)) == (META, len(lengths))
    assert {launch.variant for launch in launches} == compiled
    assert all(x.is_meta for each in launches for x in each.args if isinstance(x, torch.Tensor))
