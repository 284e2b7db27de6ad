"""A load follows its platform and its runner. Here a CPU claims to behave as a GPU does."""

import logging

import pytest

from tests.engine.test_architectures import ARCHITECTURES
from tests.support.platforms import change_platform
from tests.support.tiny import save_tiny
from triton_lm.executor.startup import build
from triton_lm.kernels.cpu import library

pytestmark = pytest.mark.skipif(library.load() is None, reason="needs gcc and AVX2")


@pytest.mark.parametrize(
    ("name", "is_paged", "graphs"),
    [("llama", True, ["decode"]), ("jamba", True, []), ("t5", False, []), ("rwkv", False, [])],
)
def test_only_a_runner_with_a_paged_cache_overlaps_and_has_a_trial_step(
    name, is_paged, graphs, tmp_path, start_engine, monkeypatch, caplog
):
    change_platform(monkeypatch, "cpu", is_asynchronous=True, has_own_memory=True, token_budget=64)
    monkeypatch.setattr("torch.cuda.set_device", lambda device: None)
    fit_budget = build.fit_budget
    monkeypatch.setattr(build, "fit_budget", lambda *args: fit_budget(*args) // 2)
    caplog.set_level(logging.INFO, "triton_lm")
    checkpoint = save_tiny(tmp_path, name, **ARCHITECTURES[name])
    executor = start_engine(checkpoint, device_map="cpu", max_sequences=4).core.executor
    assert executor.info.asynchronous == is_paged
    assert executor.info.token_budget == (32 if is_paged else 64)
    assert list(executor.runner.graphs) == graphs
    assert ("decode graphs took" in caplog.text) == bool(graphs)
