"""The CUDA path on torch's `meta` device, where tensors have shapes and no values.

A read on the host fails there, and a tensor made on the wrong device shows. On a GPU the first
would rule out CUDA graphs, and the second would crash.
"""

from collections import Counter
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.engine.test_architectures import PACKED
from tests.support.steps import chunk, packed
from tests.support.tiny import save_tiny
from triton_lm.executor.runners.graphs import host_reads
from triton_lm.executor.step import ForwardInput, placeholder
from triton_lm.kernels import table
from triton_lm.kernels.cpu import library
from triton_lm.kernels.cuda import attention as cuda
from triton_lm.model.experts import recordable_experts
from triton_lm.model.precision import choose_precision

META = torch.device("meta")


class Operations(TorchDispatchMode):
    """Counts operations by name, and notes those that take an array from the CPU."""

    def __init__(self):
        super().__init__()
        self.counts, self.on_cpu = Counter(), set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.counts[op.overloadpacket.__name__] += 1
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)]
        if any(x.is_cpu and x.ndim for x in tensors):  # CUDA takes a CPU scalar as a number
            self.on_cpu.add(str(op))
        return result


class Launches(list):
    """Takes the place of the attention kernel, which needs real memory."""

    def __getitem__(self, grid):
        return lambda *args, **constants: self.append(args)


@pytest.fixture
def on_meta(start_engine, monkeypatch):
    """Loads as on a GPU, with true 16-bit arithmetic and no CPU kernel, then moves the model."""
    monkeypatch.setattr(library, "load", lambda: None)
    monkeypatch.setattr(table, "fastest", lambda device, dtype: {})
    monkeypatch.setattr(cuda, "paged_attention", Launches())
    monkeypatch.setattr(
        "triton_lm.model.loader.choose_precision",
        lambda asked, config, *_: choose_precision(asked, config, cuda=True, cuda_bf16=True),
    )

    def start(checkpoint, precision):
        runner = start_engine(checkpoint, precision=precision, device_map="cpu").executor.runner
        assert runner.name == "packed"
        assert runner.loaded.fallbacks == [
            "serving on the reference attention: no kernel covers it here"
        ]
        runner.loaded.model.to(META)
        runner.loaded.device = META
        for layer in runner.cache.layers:
            layer.device = META
        runner.loaded.kernels.attention = cuda.kernel_for
        runner.cache.resize(8)
        return runner

    return start


def run_steps(runner):
    """A graph's padded decode step and a mixed one. Returns the first's operations."""
    decode, prefill = chunk(20, 21, 1, [0, 1]), chunk(0, 30, 1, [2, 3])
    counts = []
    with torch.no_grad(), recordable_experts(runner.loaded.model, [4]) as buckets:
        assert buckets == [4]
        for batch, rows in (
            (packed([decode], META, 4, 8), 4),
            (packed([decode, prefill], META), 2),
        ):
            forward = partial(runner.call_model, batch)
            with Operations() as operations:
                logits = forward()
            assert (logits.device, logits.shape) == (META, (rows, 512))
            assert not operations.on_cpu
            assert not host_reads(forward)
            counts.append(operations.counts)
        ahead = ForwardInput.of([decode._replace(token_ids=[placeholder(0)]), prefill], [(4, 5)])
        sampled = torch.empty(1, dtype=torch.int64, device=META)
        assert runner.forward(ahead, sampled).shape == (2, 512)
    launches = cuda.paged_attention
    assert len(launches) == 5 * len(runner.cache.layers)
    assert all(x.is_meta for args in launches for x in args if isinstance(x, torch.Tensor))
    return counts[0]


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("name", PACKED)
def test_a_step_stays_on_its_device_and_reads_nothing_back(name, precision, tmp_path, on_meta):
    runner = on_meta(save_tiny(tmp_path, name.split("+")[0], **PACKED[name]), precision)
    assert {layer.dtype for layer in runner.cache.layers} == {runner.loaded.precision.dtype}
    run_steps(runner)


@pytest.mark.parametrize("precision", ["fp16", "int8", "int8-weights"])
def test_a_llama_layer_makes_four_products(tiny, on_meta, precision):
    counts = run_steps(on_meta(tiny, precision))
    assert counts["mm"] == 2 * 4 + 1  # qkv, output, gate with up, and down; then the head


def test_large_experts_are_recorded_for_small_steps_only(tmp_path, start_engine, monkeypatch):
    model = start_engine(save_tiny(tmp_path, "mixtral"), eager=True).executor.runner.loaded.model
    stock, one_expert = model.config._experts_implementation, 2 * 96 * 64 * 4
    monkeypatch.setattr("triton_lm.model.experts._GATHERED", 16 * one_expert)
    with recordable_experts(model, [1, 2, 4, 8]) as buckets:
        assert (buckets, model.config._experts_implementation) == ([1, 2, 4], "batched_mm")
    assert model.config._experts_implementation == stock != "batched_mm"
