"""The torch reference against the definition of attention, and the CPU kernels against torch."""

from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from transformers.models.gpt_neox import modeling_gpt_neox
from transformers.models.gptj import modeling_gptj

from tests.support.attention import MIXED_STEP, VARIANTS, Case
from tests.support.instruction_sets import AVX2, running_on
from tests.support.loras import Case as LoraCase
from tests.support.steps import chunk, packed
from tests.support.two_way import STEP, TWO_WAY, TwoWayCase
from triton_lm.kernels.cpu import attention as cpu
from triton_lm.kernels.cpu import elementwise, library, lora, tape
from triton_lm.kernels.cpu.instruction_sets import INSTRUCTION_SETS
from triton_lm.kernels.cpu.matrix import PanelMatrix
from triton_lm.kernels.reference import attention as reference
from triton_lm.kernels.reference import elementwise as plain
from triton_lm.kernels.reference.lora import add_lora as reference_lora
from triton_lm.kernels.reference.matrix import FloatMatrix
from triton_lm.layers.linear import Linear
from triton_lm.quantization import formats

needs_kernels = pytest.mark.skipif(library.load() is None, reason="needs gcc and AVX2")


pytestmark = pytest.mark.usefixtures("several_threads")


@pytest.fixture(params=[AVX2, INSTRUCTION_SETS[0]], ids=["256 bits", "512 bits"])
def vectors(request):
    if library.load() is None:
        pytest.skip("needs gcc and AVX2")
    with running_on(request.param):
        yield


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(48, 16, 1), (576, 528, 41), (24, 40, 3)])
def test_each_token_gets_its_own_lora(vectors, stored, shape):
    case = LoraCase(*shape, stored)
    for add_lora in (reference_lora, lora.add_lora):
        assert_close(case.run(add_lora), case.expected(), atol=2e-5, rtol=0)


def test_a_tokens_lora_does_not_depend_on_its_batch(vectors):
    case = LoraCase(96, 64, 23)
    alone = [case.run(lora.add_lora, tokens=slice(i, i + 1)) for i in range(23)]
    assert torch.equal(case.run(lora.add_lora), torch.cat(alone))


def attention_case(seed):
    return Case(seed, [16, 64, 80, 128, 256][seed % 5], shapes=[(20, 300)] if seed < 2 else None)


@pytest.mark.parametrize("seed", range(40))
def test_the_reference_attention_equals_its_definition(seed):
    case = attention_case(seed)
    assert_close(case.run(reference.attend), case.expected(), atol=2e-5, rtol=0)


@pytest.mark.parametrize("seed", range(40))
def test_the_attention_kernel_equals_its_definition(vectors, seed):
    case = attention_case(seed)
    assert_close(case.run(cpu.attend), case.expected(), atol=2e-5, rtol=0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_alibi_and_chunks_equal_their_definition(vectors, variant):
    case = Case(1, 16, shapes=MIXED_STEP, heads=(2, 3)).vary(**VARIANTS[variant])
    expected = case.expected()
    assert_close(case.run(reference.attend), expected, atol=2e-5, rtol=0)
    assert_close(case.run(cpu.attend), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("shapes", [STEP, [(20, 129)]])  # the reference takes 128 at a time
@pytest.mark.parametrize("variant", TWO_WAY)
def test_two_way_attention_equals_torchs_with_a_mask(vectors, variant, shapes):
    case = TwoWayCase(**TWO_WAY[variant], shapes=shapes)
    expected = case.expected()
    assert_close(case.run(reference.attend), expected, atol=2e-5, rtol=0)
    assert_close(case.run(cpu.attend), expected, atol=2e-5, rtol=0)


@needs_kernels
def test_a_tape_looks_as_far_ahead_as_each_step_says():
    case = TwoWayCase("runs")
    ahead = case.batch.ahead.clone()
    case.batch.ahead.zero_()
    replay = tape.record(partial(case.run, cpu.attend), tape.Workspace())
    case.batch.ahead.copy_(ahead)
    assert_close(replay(), case.expected(), atol=2e-5, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("seed", range(10))
def test_a_half_precision_cache_is_written_and_read_as_torch_would(vectors, seed, dtype):
    in_bf16 = dtype == torch.bfloat16 and library.load().instruction_set.has_bf16

    def run(attend, change=lambda values: values):
        case = Case(seed, [16, 64, 80, 128, 256][seed % 5])
        case.dense = [(q.to(dtype).float(), k, change(v)) for q, k, v in case.dense]
        layer = case.layer
        layer.dtype, layer.keys = dtype, layer.keys.to(dtype)
        layer.values = change(layer.values.to(dtype))
        return case.run(attend), layer.keys, layer.values

    (got, *written), (expected, *rounded) = run(cpu.attend), run(reference.attend)
    # A product in bf16 rounds each value's weight, by at most 1 part in 256.
    rounding = run(reference.attend, torch.abs)[0] / 256 if in_bf16 else 0
    assert ((got - expected).abs() <= 2e-5 + rounding).all()
    assert_close(written, rounded, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("size", [21, 64])
def test_a_token_attends_alike_in_a_prefill_and_in_a_decode(vectors, dtype, size):
    case = Case(0, size, dtype, shapes=[(0, 70)], heads=(2, 3))
    (q, k, v), table = [x.float() for x in case.dense[0]], case.batch.block_tables.tolist()
    whole = cpu.attend(q, k, v, case.layer, case.batch)
    assert_close(whole, case.expected(), atol=0.02 if dtype == torch.bfloat16 else 2e-5, rtol=0)
    for at in range(70):
        heads = (x[:, :, at : at + 1] for x in (q, k, v))
        alone = cpu.attend(*heads, case.layer, packed([chunk(at, at + 1, 1, table)], "cpu"))
        assert torch.equal(alone[0, 0], whole[0, at])


@needs_kernels
def test_a_cached_library_that_is_cut_short_or_not_private_is_built_again(tmp_path, monkeypatch):
    source = tmp_path / "kernels.c"  # the real one takes seconds to compile
    source.write_text("long play(void) { return 3; }")
    monkeypatch.setattr(library, "_SOURCE", source)

    def load(cache):
        monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
        return library.load.__wrapped__().functions

    built = Path(load(tmp_path / "whole")._name)
    cached = tmp_path / "cut/triton-lm" / built.name
    cached.parent.mkdir(parents=True)
    cached.write_bytes(built.read_bytes()[:5000])
    assert load(tmp_path / "cut").play(b"", 0, 0) == 3
    assert cached.stat().st_size == built.stat().st_size
    cached.chmod(0o777)
    load(tmp_path / "cut")
    assert cached.stat().st_mode & 0o777 == 0o755


@pytest.mark.parametrize("int8", [formats.INT8_GROUPS, formats.INT8_ROWS])
def test_int8_weights_round_to_the_nearest_step(monkeypatch, int8):
    monkeypatch.setattr(formats, "_AT_ONCE_ON_CPU", 140)  # two rows at a time
    torch.manual_seed(0)
    weight = torch.randn(5, 70) / 10
    weight[0] = 0
    error = (int8.round(weight, torch.float32).dense(torch.float32) - weight).abs()
    assert (error <= weight.abs().amax(1, keepdim=True) / 254 + 1e-7).all()


@pytest.mark.parametrize("ops", [plain, elementwise])
@pytest.mark.parametrize("size", [96, 10])
def test_elementwise_kernels_equal_torch(vectors, ops, size):
    torch.manual_seed(0)
    x, weight = torch.randn(1, 40, size) * torch.logspace(-3, 2, 40)[:, None], torch.randn(size)
    assert_close(ops.silu_gate(x), functional.silu(x[..., : size // 2]) * x[..., size // 2 :])
    assert_close(ops.gelu(x, False), functional.gelu(x.double()).float(), atol=1e-6, rtol=1e-6)
    assert_close(ops.gelu(x, True), functional.gelu(x, approximate="tanh"), atol=1e-6, rtol=1e-6)
    for addend, total in ((None, x), (x.flip(2), x + x.flip(2))):
        rms = functional.rms_norm(total, (size,), weight, 1e-5)
        assert_close(ops.norm(x, addend, weight, None, 1e-5, False), (total, rms))
        layer = functional.layer_norm(total, (size,), weight, -weight, 1e-5)
        assert_close(ops.norm(x, addend, weight, -weight, 1e-5, True), (total, layer))
    q, (cos, sin) = torch.randn(1, 40, 3, 16).transpose(1, 2), torch.randn(2, 1, 40, 16)
    rotated = q * cos + torch.cat([-q[..., 8:], q[..., :8]], -1) * sin
    assert_close(ops.rotary((q, q[:, :1]), cos, sin, False), (rotated, rotated[:, :1]))


@pytest.mark.parametrize("pairs", [8, 3])
def test_rotary_turns_part_of_a_head_as_transformers_does(vectors, pairs):
    torch.manual_seed(0)
    q = torch.randn(1, 40, 3, 48)[..., 16:32].transpose(1, 2)  # one of three in a product
    cos, sin = torch.randn(1, 40, 4 * pairs).chunk(2, -1)
    expected = modeling_gpt_neox.apply_rotary_pos_emb(q, q, cos, sin)
    assert_close(elementwise.rotary((q, q), cos, sin, False), expected)
    cos, sin, width = cos[..., :pairs], sin[..., :pairs], 2 * pairs
    turned = modeling_gptj.apply_rotary_pos_emb(q.transpose(1, 2)[..., :width], sin, cos)
    expected = torch.cat([turned.transpose(1, 2), q[..., width:]], -1)
    assert_close(elementwise.rotary((q,), cos, sin, True), (expected,))


@needs_kernels
def test_a_kernel_refuses_memory_that_it_would_misread():
    with pytest.raises(TypeError, match="expected fp32"):
        elementwise.norm(torch.ones(2, 8).half(), None, torch.ones(8), None, 1e-5, False)


def product_with(weight):
    return Linear(PanelMatrix(FloatMatrix(weight)), None, torch.float32)


@needs_kernels
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_tape_repeats_kernels_views_copies_and_updates(mode):
    matrix, x = product_with(torch.randn(16, 8)), torch.zeros(2, 8)

    def forward():
        y = elementwise.silu_gate(matrix(x + 1)).T.reshape(2, 8) * x
        y += torch.zeros(8).add_(2)
        return torch.cat(y.max(1)[:1] + y.split(1)[0].unbind()).tanh()

    with mode():
        replay = tape.record(forward, tape.Workspace())
        for _ in range(3):
            x.normal_()
            assert torch.equal(replay(), forward())


@needs_kernels
def test_tapes_share_a_few_buffers_and_keep_what_is_still_needed():
    torch.manual_seed(0)
    matrix, workspace, addresses = product_with(torch.randn(8, 8) / 8), tape.Workspace(), set()

    def forward(x):
        early = matrix(x)[:, :4]  # only this view keeps its buffer
        for _ in range(30):
            x = x + matrix(x).tanh()
            addresses.add(x.data_ptr())
        return x[:, 4:] * early

    inputs = [torch.zeros(rows, 8) for rows in (5, 2)]
    replays = [tape.record(partial(forward, x), workspace) for x in inputs]
    assert len(addresses) <= 4
    for x, replay in 2 * [*zip(inputs, replays, strict=True)]:
        x.normal_()
        assert torch.equal(replay(), forward(x))
