"""The Triton-language kernel: on the GPU if there is one, else in Triton's interpreter."""

import json
import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from tests.support.attention import Case
from tests.support.reference import Reference
from tests.support.tiny import ROOT, save_tiny
from triton_lm.api.request import Request
from triton_lm.engine.startup import complete
from triton_lm.executor.startup.fast_paths import compile_attention
from triton_lm.kernels import table
from triton_lm.kernels.cuda import attention as cuda
from triton_lm.kernels.reference import attention as reference

pytestmark = pytest.mark.kernel
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3}
if DEVICE == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
    TOLERANCES[torch.bfloat16] = 3e-2  # the interpreter gets bf16 wrong


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("seed", range(10))
def test_ragged_batches_equal_the_reference(seed, dtype):
    case = Case(seed, [64, 80, 96, 128, 256][seed % 5], dtype, DEVICE)
    assert_close(case.run(cuda.attend), case.run(reference.attend), atol=TOLERANCES[dtype], rtol=0)


@pytest.mark.parametrize("seed", range(6))
def test_long_contexts_at_small_batch_are_split(seed):
    case = Case(seed, 64, device=DEVICE, shapes=[(700, 1), (0, 1)])
    assert cuda.count_splits(case.layer, 2, 2) > 1
    assert_close(case.run(cuda.attend), case.expected(), atol=2e-5, rtol=0)


@pytest.mark.parametrize("seed", range(8))
def test_the_steps_run_at_load_compile_every_variant_that_traffic_can_need(seed):
    layer = Case(seed, 64).layer

    def variant(tokens, sequences):
        return tuple(cuda.constants(layer, tokens, sequences).items())

    compiled = {variant(sequences * each, sequences) for sequences, each in cuda.VARIANT_STEPS}
    sizes = [*range(1, 300, 7), 2048, 4096]
    assert {variant(t, s) for t in sizes for s in sizes if s <= t} == compiled


def test_blocks_beyond_32_bit_offsets():
    case = Case(1, 256, torch.float16, DEVICE, shapes=[(0, 20)])
    layer, expected = case.layer, case.expected()
    shift = 2**31 // layer.keys[0].numel() + 1
    layer.allocate(shift + len(layer.keys))  # only the blocks written to take memory on the CPU
    case.batch.block_tables.add_(shift)
    case.batch.slot_mapping.add_(shift * 16)
    assert_close(case.run(cuda.attend), expected, atol=4e-3, rtol=0)


def test_the_kernel_drives_a_whole_model_to_the_same_tokens(tmp_path, start_engine, monkeypatch):
    fastest = table.fastest
    monkeypatch.setattr(table, "fastest", lambda *a: fastest(*a) | {"attention": cuda.kernel_for})
    monkeypatch.setattr(cuda, "_MAX_SPLITS", 2)  # the interpreter runs programs one by one
    monkeypatch.setattr("triton_lm.executor.startup.record.CPU_BUCKETS", (2,))
    checkpoint = save_tiny(tmp_path, "gemma2")
    engine = start_engine(checkpoint, max_batch_tokens=16)
    monkeypatch.setattr(cuda, "VARIANT_STEPS", ((1, 1), (3, 1), (1, 17)))
    compile_attention(engine.executor.runner)
    assert engine.executor.runner.attention_functions == {cuda.attend}
    prompts = [tuple(range(20, 45)), (7, 8, 9) * 3]
    rows = complete(engine, [Request(input_ids=prompt, max_tokens=6) for prompt in prompts])
    expected = Reference(checkpoint)
    assert [[t.id for t in row[0].tokens] for row in rows] == [
        expected.greedy(p, 6) for p in prompts
    ]


@pytest.mark.parametrize(("arch", "limit"), [(75, 64), (80, 163), (86, 99), (90, 227)])
def test_it_compiles_within_each_cards_shared_memory(arch, limit):
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "tests.support.compile_kernel", str(arch)]
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    shared = json.loads(result.stdout.splitlines()[-1])
    assert len(shared) >= 5
    assert max(shared.values()) <= limit * 1024, shared
