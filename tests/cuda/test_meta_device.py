"""The CUDA path on torch's `meta` device, where tensors have shapes and no values.

A read on the host fails there, and a tensor made on the wrong device shows. On a GPU the first
would rule out CUDA graphs, and the second would crash.
"""

from collections import Counter
from dataclasses import replace
from functools import partial

import msgspec
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.engine.test_architectures import HYBRID, PACKED
from tests.support.cuda import recorded_launches
from tests.support.loras import save_lora
from tests.support.platforms import load_as_on_a_gpu
from tests.support.steps import chunk, packed
from tests.support.tiny import save_tiny
from triton_lm.devices.recorder import host_reads
from triton_lm.executor.step import ForwardInput, placeholder
from triton_lm.kernels import table
from triton_lm.kernels.cuda.experts import PackedStack
from triton_lm.kernels.cuda.int8 import FusedInt8Matrix
from triton_lm.kernels.cuda.matrix import as_grouped
from triton_lm.kernels.reference.matrix import Int8Matrix
from triton_lm.layers.edits import Edits
from triton_lm.layers.expert_stacks import recordable_experts
from triton_lm.layers.experts import experts_of
from triton_lm.layers.lora import loras_of

META = torch.device("meta")


class Operations(TorchDispatchMode):
    """Counts operations that launch a kernel, and notes those that take an array from the CPU."""

    def __init__(self):
        super().__init__()
        self.counts, self.on_cpu = Counter(), set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        if not (op.is_view or "empty" in name or name == "_unsafe_view"):
            self.counts[name] += 1
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)]
        if any(x.is_cpu and x.ndim for x in tensors):  # CUDA takes a CPU scalar as a number
            self.on_cpu.add(str(op))
        return result


@pytest.fixture
def on_meta(start_engine, monkeypatch):
    """Loads as on a GPU, then moves the model."""
    load_as_on_a_gpu(monkeypatch)

    def start(checkpoint, precision, **settings):
        engine = start_engine(checkpoint, precision=precision, device_map="cpu", **settings)
        runner = engine.core.executor.runner
        assert runner.name == "packed"
        assert runner.loaded.fallbacks == [
            "serving on the reference attention: no kernel covers it here"
        ]
        runner.loaded.model.to(META)
        runner.loaded.device = META
        for layer in runner.cache.layers:
            layer.device = META
            layer.slopes = None if layer.slopes is None else layer.slopes.to(META)
        vars(runner.loaded.kernels).update(table.cuda_kernels())
        for experts in experts_of(runner.loaded.model):
            experts.stack(lambda plain, dtype: PackedStack([*map(as_grouped, plain)], dtype))
        for module in list(runner.loaded.model.modules()):
            if isinstance(getattr(module, "matrix", None), Int8Matrix):
                module.matrix = FusedInt8Matrix(module.matrix)
            for updates in loras.parts.values() if (loras := loras_of(module)) else ():
                updates.move_to(META)
        runner.cache.allocate(replace(runner.cache.config, num_blocks=8))
        return runner

    return start


def run_steps(runner):
    """A graph's padded decode step and a mixed one. Returns the first's launches, by name."""
    decode, prefill = chunk(20, 21, 1, [0, 1]), chunk(0, 30, 1, [2, 3])
    counts = []
    with (
        torch.no_grad(),
        recordable_experts(runner.loaded.model, [4]) as buckets,
        recorded_launches() as launches,
    ):
        assert buckets == [4]
        for batch, rows in (
            (packed([decode], META, 4, 8), 4),
            (packed([decode, prefill], META), 2),
        ):
            forward, earlier = partial(runner.call_model, batch), len(launches)
            with Operations() as operations:
                logits = forward()
            assert (logits.device, logits.shape) == (META, (rows, 512))
            assert not operations.on_cpu
            counts.append(operations.counts + Counter(x.variant[0] for x in launches[earlier:]))
            assert not host_reads(forward)
        ahead = ForwardInput.of(
            [msgspec.structs.replace(decode, token_ids=[placeholder(0)]), prefill], [(4, 5)]
        )
        sampled = torch.empty(1, dtype=torch.int64, device=META)
        assert runner.forward(ahead, sampled).shape == (2, 512)
    assert [each["paged_attention"] for each in counts] == [len(runner.cache.layers)] * 2
    assert all(x.is_meta for each in launches for x in each.args if isinstance(x, torch.Tensor))
    return counts[0]


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("name", PACKED)
def test_a_step_stays_on_its_device_and_reads_nothing_back(name, precision, tmp_path, on_meta):
    runner = on_meta(save_tiny(tmp_path, name.split("+")[0], **PACKED[name]), precision)
    assert {layer.dtype for layer in runner.cache.layers} == {runner.loaded.precision.dtype}
    run_steps(runner)


@pytest.mark.parametrize(
    ("name", "precision", "expected"),
    [("llama", precision, 11) for precision in ("fp16", "int8", "int8-weights")]
    + [("codegen", "int8", 12), ("gptj", "fp16", 12), ("gpt2", "int8-weights", 10)],
)
def test_a_layer_makes_four_products_and_at_most_12_launches(
    name, expected, precision, tmp_path, on_meta
):
    two, three = (
        run_steps(on_meta(save_tiny(tmp_path / str(n), name, num_hidden_layers=n), precision))
        for n in (2, 3)
    )
    layer = three - two
    assert layer["mm"] + layer["addmm"] == (4 if precision == "fp16" else 0)
    assert layer["int8_matmul"] == (0 if precision == "fp16" else 4)
    assert layer.total() == expected, layer


@pytest.mark.parametrize("name", ["qwen3_5_text", "falcon_h1", "lfm2"])
def test_a_mixer_reaches_its_states_in_one_launch_for_each(name, tmp_path, on_meta, monkeypatch):
    # Weights on `meta` would count as offloaded.
    monkeypatch.setattr("triton_lm.executor.runners.hybrid.has_kernels", lambda mixer: True)
    runner = on_meta(save_tiny(tmp_path, name, **HYBRID[name]), "bf16")
    mixers = len(runner._mixers)
    with Edits() as edits:
        assert runner.pack_mixers(8, edits)
        launches = run_steps(runner)
    assert launches["convolve_kernel"] == mixers
    assert launches["recur_kernel"] == (0 if name == "lfm2" else mixers)
    assert launches["gated_norm_kernel"] == (mixers if name == "qwen3_5_text" else 0)


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_quantized_experts_are_chosen_on_the_device(name, tmp_path, on_meta):
    launches = run_steps(on_meta(save_tiny(tmp_path, name), "int8"))
    kernels = ("route_kernel", "grouped_matmul", "mix_kernel")
    assert [launches[kernel] for kernel in kernels] == [2, 4, 2]


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_any_number_of_loras_adds_two_launches_to_a_matrix(precision, tiny, tmp_path, on_meta):
    loras = tuple(save_lora(tiny, tmp_path / name) for name in "abc")
    more = run_steps(on_meta(tiny, precision, lora=loras)) - run_steps(on_meta(tiny, precision))
    assert more == {"shrink_kernel": 2 * 7, "expand_kernel": 2 * 7}


def test_large_experts_are_recorded_for_small_steps_only(tmp_path, start_engine, monkeypatch):
    model = start_engine(
        save_tiny(tmp_path, "mixtral"), eager=True
    ).core.executor.runner.loaded.model
    stock, one_expert = model.config._experts_implementation, 2 * 96 * 64 * 4
    monkeypatch.setattr("triton_lm.layers.expert_stacks._GATHERED", 16 * one_expert)
    with recordable_experts(model, [1, 2, 4, 8]) as buckets:
        assert (buckets, model.config._experts_implementation) == ([1, 2, 4], "batched_mm")
    assert model.config._experts_implementation == stock != "batched_mm"
