"""Whole models under a thread count that changes, as it does beside other processes."""

import itertools
from functools import partial

import pytest
import torch

from tests.engine.test_architectures import ARCHITECTURES
from tests.support.tiny import save_tiny
from triton_lm.api.request import Request
from triton_lm.frontend.engine import complete
from triton_lm.kernels.cpu import library, threads
from triton_lm.kernels.cpu.share import Share
from triton_lm.kernels.cpu.usage import Reading, Window
from triton_lm.loading.loader import CheckpointLoader

LIMIT = 3
REQUESTS = [
    Request(
        input_ids=tuple(range(30, 70 + seed)),
        max_tokens=6,
        ignore_eos=True,
        temperature=0.9,
        top_p=0.9,
        seed=seed,
        repetition_penalty=1.2,
        num_top_log_probs=3,
    )
    for seed in range(3)
]


class Machine:
    """Stands in for Linux's counters. Each chance to adjust the threads ends a long window."""

    def __init__(self):
        self.free_cores = itertools.repeat(8)
        self.counts = []  # the threads in each window

    def window(self):
        self.counts.append(torch.get_num_threads())
        return Window(seconds=10, free_cores=next(self.free_cores), waited=5)


@pytest.fixture
def machine(monkeypatch):
    machine, before = Machine(), torch.get_num_threads()
    monkeypatch.setattr(threads, "_team", threads._Team())
    monkeypatch.setattr(threads, "read_usage", partial(Reading, -1e9, {}, {}, {}))
    monkeypatch.setattr(Reading, "since", lambda self, earlier: machine.window())
    monkeypatch.setattr(Share, "_claim_if_due", lambda self: None)
    monkeypatch.setattr("triton_lm.executor.startup.build.cpu_limit", lambda: 8)
    torch.set_num_threads(LIMIT)
    yield machine
    torch.set_num_threads(before)


def test_a_load_gives_up_threads_and_leaves_the_limit_for_the_next(
    tiny, start_engine, machine, monkeypatch
):
    load, counts = CheckpointLoader.load, []

    def watched(*arguments):
        counts.append(torch.get_num_threads())
        loaded = load(*arguments)
        counts.append(torch.get_num_threads())
        return loaded

    monkeypatch.setattr(CheckpointLoader, "load", watched)
    machine.free_cores = itertools.chain([8], itertools.repeat(1))
    engine = start_engine(tiny, device_map="cpu", eager=True)
    start_engine(tiny, device_map="cpu", eager=True)
    assert counts == [LIMIT, 1, 1, 1]
    machine.free_cores = itertools.repeat(8)
    complete(engine, REQUESTS)
    assert torch.get_num_threads() == LIMIT


def test_without_our_kernels_the_count_changes_before_each_layer(tiny, start_engine, machine):
    engine = start_engine(tiny, device_map="cpu", eager=True)
    counts = []
    for layer in engine.core.executor.runner.loaded.model.model.layers:
        layer.mlp.register_forward_hook(lambda *_: counts.append(torch.get_num_threads()))
    machine.free_cores = itertools.chain([8, 2], itertools.repeat(1))  # the step, then its layers
    complete(engine, [Request(input_ids=(30, 31), max_tokens=1)])
    assert counts == [2, 1]


def test_a_count_that_other_code_sets_is_the_upper_limit(machine):
    machine.free_cores = itertools.repeat(1)
    with threads.AdjustingThreads():
        assert torch.get_num_threads() == 1
    assert torch.get_num_threads() == LIMIT  # from which a rank takes its part
    machine.free_cores = itertools.repeat(8)
    for limit in (1, 2):
        torch.set_num_threads(limit)
        threads.adjust_threads()
        threads.adjust_threads()
        assert torch.get_num_threads() == limit


@pytest.mark.skipif(library.load() is None, reason="needs gcc and AVX2")
@pytest.mark.parametrize(
    ("name", "precision"), [("llama", "int8"), ("qwen3_5_text", "fp32"), ("rwkv", "fp32")]
)
def test_answers_are_the_same_when_the_count_changes_inside_steps(
    name, precision, tmp_path, start_engine, machine, monkeypatch
):
    checkpoint = save_tiny(tmp_path, name, **ARCHITECTURES[name])
    machine.free_cores = itertools.repeat(1)
    engine = start_engine(checkpoint, precision=precision, device_map="cpu", prefix_cache=False)
    expected = complete(engine, REQUESTS)
    monkeypatch.setattr(library, "_PLAY_SECONDS", 0)  # a tape pauses after every call
    machine.free_cores = itertools.cycle([3, 1, 2, 1, 1, 1, 1])
    machine.counts.clear()
    assert complete(engine, REQUESTS) == expected
    assert set(machine.counts) == {1, 2, 3}
    assert len(machine.counts) > 8 * REQUESTS[0].max_tokens  # a window for each product
