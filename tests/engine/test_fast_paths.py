"""A fast path that is wrong is dropped alone at load, and one model's never touch another."""

import logging

import pytest
import torch
from torch.utils._pytree import tree_map
from transformers.models.llama import modeling_llama

from tests.engine.test_loop import ids, mixed_requests, run
from tests.support.instruction_sets import use_torchs_products
from tests.support.reference import Reference
from tests.support.tiny import save_tiny
from triton_lm.api.request import Request
from triton_lm.frontend.engine import complete
from triton_lm.fusions import FUSIONS
from triton_lm.fusions.mlps import GatedMlp
from triton_lm.fusions.norms import Norm
from triton_lm.fusions.projections import Columns
from triton_lm.kernels.cpu import attention, elementwise, library, matrix, tape
from triton_lm.kernels.cpu.matrix import PanelMatrix
from triton_lm.kernels.reference import attention as reference
from triton_lm.kernels.table import Kernels, fastest_on_cpu
from triton_lm.loading.loader import CheckpointLoader

pytestmark = pytest.mark.skipif(library.load() is None, reason="needs gcc and AVX2")
KERNELS = fastest_on_cpu(torch.device("cpu"), torch.float32, "fp32")
MODULES = {"fused MLPs": GatedMlp, "fused norms": Norm, "merged q, k and v": Columns}
EVERYTHING = {*MODULES, *(f"the {name} kernel" for name in KERNELS)}


def paths_in_use(loaded):
    kinds = set(map(type, loaded.model.modules()))
    kernels = {name for name in KERNELS if getattr(loaded.kernels, name) != getattr(Kernels, name)}
    assert (PanelMatrix in kinds) == ("matmul" in kernels)
    return {name for name, kind in MODULES.items() if kind in kinds} | {
        f"the {name} kernel" for name in kernels
    }


def assert_right(engine, checkpoint):
    (tokens,) = run(engine, [Request(input_ids=(7, 8), max_tokens=20)])
    assert tokens == Reference(checkpoint).greedy([7, 8], 20)


@pytest.mark.parametrize(
    ("target", "name", "path"),
    [
        (attention, "attend", "the attention kernel"),
        (elementwise, "norm", "the norm kernel"),
        (elementwise, "rotary", "the rotary kernel"),
        (elementwise, "silu_gate", "the silu_gate kernel"),
        (PanelMatrix, "forward", "the matmul kernel"),
        (GatedMlp, "forward", "fused MLPs"),
        (Columns, "forward", "merged q, k and v"),
    ],
)
def test_a_wrong_fast_path_is_dropped_and_the_others_stay(
    tiny, start_engine, monkeypatch, caplog, target, name, path
):
    real, load, loads = getattr(target, name), CheckpointLoader.load, []
    monkeypatch.setattr(target, name, lambda *args: tree_map(lambda x: x * 2, real(*args)))
    monkeypatch.setattr(CheckpointLoader, "load", lambda *args: loads.append(1) or load(*args))
    engine = start_engine(tiny, device_map="cpu")
    monkeypatch.undo()
    runner = engine.core.executor.runner
    (reason,) = runner.loaded.fallbacks
    cause = "its product differs" if target is PanelMatrix else "the logits differ"
    assert reason.startswith(f"serving without {path}: {cause}")
    assert reason in caplog.text
    assert (paths_in_use(runner.loaded), len(loads)) == (EVERYTHING - {path}, 1)
    assert (runner.cache.attention_functions == {reference.attend}) == (target is attention)
    assert_right(engine, tiny)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8", "int8-weights"])
def test_weights_come_back_whole_from_a_kernel_that_fails(
    tmp_path, start_engine, monkeypatch, precision
):
    checkpoint = save_tiny(tmp_path, "gpt2")  # it has biases, and a tied output layer
    use_torchs_products(monkeypatch)
    expected = ids(complete(start_engine(checkpoint, precision=precision), mixed_requests(4)))
    # Without the check of each matrix, all are converted before the failure shows.
    monkeypatch.setattr(matrix, "pack", lambda plain, dtype, products: PanelMatrix(plain, products))
    monkeypatch.setattr(PanelMatrix, "forward", lambda self, x, bias: 1 / 0)
    engine = start_engine(checkpoint, precision=precision, device_map="cpu")
    assert engine.core.executor.info.fallbacks == [
        "serving without the matmul kernel: division by zero"
    ]
    assert ids(complete(engine, mixed_requests(4))) == expected


def test_a_fusion_that_raises_halfway_leaves_nothing_behind(tiny, start_engine, monkeypatch):
    def halfway(loaded, edits):
        edits.set(loaded.model.model, "norm", torch.nn.Identity())
        raise ValueError("a bug")

    monkeypatch.setitem(FUSIONS, "fused norms", halfway)
    engine = start_engine(tiny, device_map="cpu")
    assert engine.core.executor.info.fallbacks == ["serving without fused norms: a bug"]
    assert paths_in_use(engine.core.executor.runner.loaded) == EVERYTHING - {"fused norms"}
    assert_right(engine, tiny)


def test_a_wrong_graph_is_caught_at_load(tiny, start_engine, monkeypatch, caplog):
    monkeypatch.setattr(tape, "record", lambda forward, workspace: forward().clone)
    assert_right(start_engine(tiny, device_map="cpu"), tiny)
    assert "decode graphs are off: the graph" in caplog.text


def test_two_models_in_one_process_keep_their_own_kernels(tiny, start_engine):
    stock, calls = modeling_llama.apply_rotary_pos_emb, []
    first, second = start_engine(tiny), start_engine(tiny)
    kernels = first.core.executor.runner.loaded.kernels
    real, kernels.rotary = kernels.rotary, lambda *args: calls.append(1) or real(*args)
    assert modeling_llama.apply_rotary_pos_emb is stock
    assert_right(second, tiny)
    assert not calls
    assert_right(first, tiny)
    assert calls


@pytest.mark.parametrize("precision", ["fp32", "int8-weights"])
def test_a_machine_with_no_compiler_still_serves(
    tiny, start_engine, monkeypatch, tmp_path, caplog, precision
):
    expected = ids(
        complete(start_engine(tiny, precision=precision, device_map="cpu"), mixed_requests(4))
    )
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    caplog.set_level(logging.WARNING)
    library.load.cache_clear()
    try:
        engine = start_engine(tiny, precision=precision, device_map="cpu")
        assert ids(complete(engine, mixed_requests(4))) == expected
    finally:
        library.load.cache_clear()
    assert "serving without the CPU kernels" in caplog.text
