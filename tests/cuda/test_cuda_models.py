"""Whole models on the CUDA kernels and on both kinds of graph."""

import random

import pytest
import torch
import triton
from peft import PeftModel

from benchmarks.gpu.packers import store_as
from tests.engine.test_loop import ids, mixed_requests
from tests.support.cuda import ADA, DEVICE, interpreted_as
from tests.support.loras import save_lora
from tests.support.platforms import add_kernels, change_platform
from tests.support.reference import Reference
from tests.support.rounded import rounded_reference
from tests.support.tiny import save_tiny
from triton_lm.api.request import Request
from triton_lm.executor.startup.fast_paths import compile_attention
from triton_lm.frontend.engine import complete
from triton_lm.kernels import table
from triton_lm.kernels.cuda import attention, grouped, int8, lora, matvec, sampling
from triton_lm.kernels.cuda.experts import PackedStack
from triton_lm.kernels.cuda.grouped import Product
from triton_lm.kernels.cuda.matrix import pack, stack, use_fp8
from triton_lm.kernels.reference.grouped import GroupedMatrix
from triton_lm.layers.experts import experts_of
from triton_lm.layers.lora import loras_of
from triton_lm.quantization.precision import TRAITS, choose_precision

pytestmark = pytest.mark.kernel
# The interpreter takes about 10 ms for each program, so these are as small as can be.
ONE_LAYER = {
    "gemma2": {"num_hidden_layers": 1, "num_key_value_heads": 1},
    "codegen": {"n_layer": 1},
}
NARROW = {"num_hidden_layers": 1, "intermediate_size": 32}


@pytest.fixture
def cuda_kernels(monkeypatch):
    """A tape cannot record the interpreter, so there the model runs without graphs."""
    if DEVICE == "cpu":
        kernels = table.cuda_kernels
        change_platform(monkeypatch, "cpu", kernels=lambda *_: kernels(), decode_buckets=())
        monkeypatch.setattr(matvec, "_TILE_BYTES", 1 << 16)
        monkeypatch.setattr(attention, "_MAX_SPLITS", 2)
        monkeypatch.setattr(attention, "variant_steps", lambda layer: [(1, 1), (3, 1), (1, 17)])


@pytest.mark.parametrize("name", ONE_LAYER)
def test_the_kernels_drive_a_whole_model_to_the_same_tokens(
    name, tmp_path, start_engine, cuda_kernels
):
    checkpoint = save_tiny(tmp_path, name, **ONE_LAYER[name])
    engine = start_engine(checkpoint, max_batch_tokens=32)
    runner = engine.core.executor.runner
    compile_attention(runner, runner.cache)
    assert runner.loaded.fallbacks == []
    unused = {"experts": table.Kernels.experts, "fp8": table.Kernels.fp8}
    assert runner.loaded.kernels == table.Kernels(**table.cuda_kernels() | unused)
    assert runner.cache.attention_functions == {attention.attend}
    prompts = [tuple(range(20, 55)), (7, 8, 9) * 3]
    rows = complete(engine, [Request(input_ids=prompt, max_tokens=4) for prompt in prompts])
    expected = Reference(checkpoint)
    assert [[t.id for t in row[0].tokens] for row in rows] == [
        expected.greedy(p, 4) for p in prompts
    ]


@pytest.fixture
def quantized_kernels(monkeypatch):
    """Loads as on a GPU with FP8, in 16 bits, but with no other kernel and no graph.

    A test can add to the kernels that this yields.
    """

    def matmul(matrix, dtype):
        return pack(matrix, dtype) if isinstance(matrix, GroupedMatrix) else matrix

    entries = {"matmul": matmul, "experts": stack, "fp8": use_fp8}
    if DEVICE == "cpu":
        like_cuda = {"repacks_weights": False, "splits_experts": False, "decode_buckets": ()}
        change_platform(monkeypatch, "cpu", kernels=lambda *_: {**entries}, **like_cuda)
        monkeypatch.setattr("triton_lm.kernels.cuda.matrix.VARIANT_TOKENS", (1,))
        monkeypatch.setattr("triton_lm.kernels.cuda.matrix._EXPERTS_TOKENS", (1,))
        monkeypatch.setattr("triton_lm.kernels.cpu.library.load", lambda: None)
        monkeypatch.setattr(
            "triton_lm.loading.loader.choose_precision",
            lambda asked, config, *_: choose_precision(asked, config, cuda=True, cuda_bf16=True),
        )
    with interpreted_as(ADA):
        yield entries


def lost(engine):
    return [loss for loss in engine.core.executor.info.fallbacks if "attention" not in loss]


def prompt_error(engine, reference, length, **options):
    prompt = random.Random(0).choices(range(6, 500), k=length)
    request = Request(input_ids=prompt, max_tokens=1, return_prompt_log_probs=True, **options)
    ((output,),) = complete(engine, [request])
    got = torch.tensor([token.log_prob for token in output.prompt[1:]])
    return (got - torch.tensor(reference.chosen(prompt[:1], prompt[1:]))).abs().mean()


def test_int4_shares_its_int8_token_table_with_the_output_layers_kernel(
    tmp_path, start_engine, quantized_kernels, monkeypatch
):
    quantized_kernels["matmul"] = pack
    if DEVICE == "cpu":
        monkeypatch.setattr(matvec, "_TILE_BYTES", 1 << 16)
    checkpoint = save_tiny(tmp_path, **NARROW, tie_word_embeddings=True)
    engine = start_engine(checkpoint, precision="int4")
    model = engine.core.executor.runner.loaded.model
    assert lost(engine) == []
    assert sum(isinstance(module, Product) for module in model.modules()) == 4
    assert type(model.lm_head.matrix) is int8.FusedInt8Matrix
    assert model.lm_head.matrix.codes is model.get_input_embeddings().matrix.codes
    assert (
        prompt_error(engine, rounded_reference(checkpoint, "int4"), 12) < TRAITS["fp16"].bounds[0]
    )


def test_a_lora_adds_to_the_product_of_packed_codes(tmp_path, start_engine, quantized_kernels):
    quantized_kernels["lora"] = lora.add_lora
    checkpoint = save_tiny(tmp_path / "base", **NARROW)
    adapter = save_lora(checkpoint, tmp_path / "a", size=0.2, target_modules=["v_proj"])
    base = Reference(checkpoint)
    store_as("AWQ", base.model, tmp_path / "base")
    engine = start_engine(checkpoint, precision="auto", lora=(adapter,))
    loaded = engine.core.executor.runner.loaded
    (changed,) = (module for module in loaded.model.modules() if loras_of(module))
    assert (lost(engine), loaded.kernels.lora) == ([], lora.add_lora)
    assert type(changed.matrix) is grouped.PackedMatrix
    limit = TRAITS["fp16"].bounds[0]
    assert prompt_error(engine, base, 12, lora_name="a") > 2 * limit
    base.model = PeftModel.from_pretrained(base.model, adapter.source).get_base_model()
    assert prompt_error(engine, base, 12, lora_name="a") < limit


@pytest.mark.parametrize("is_right", [True, False])
def test_experts_with_biases_and_a_clamped_gate_are_stacked_if_the_logits_hold(
    is_right, tmp_path, start_engine, quantized_kernels, monkeypatch
):
    checkpoint = save_tiny(tmp_path, "gpt_oss", **NARROW)
    if not is_right:
        mix = PackedStack.mix
        monkeypatch.setattr(PackedStack, "mix", lambda *args: -mix(*args))
    engine = start_engine(checkpoint, precision="int8")
    (experts,) = experts_of(engine.core.executor.runner.loaded.model)
    assert experts.is_stacked == is_right
    names = [loss.partition(":")[0] for loss in lost(engine)]
    assert names == ([] if is_right else ["serving without the experts kernel"])
    assert prompt_error(engine, Reference(checkpoint), 20) < TRAITS["int8-weights"].bounds[0]


@pytest.mark.skipif(DEVICE == "cuda", reason="gpu-check has this path")
@pytest.mark.parametrize("is_right", [True, False])
def test_an_fp8_checkpoint_keeps_its_kernel_with_or_without_fp8_arithmetic(
    is_right, tmp_path, start_engine, quantized_kernels, monkeypatch
):
    checkpoint = save_tiny(tmp_path, **NARROW, max_position_embeddings=256)
    reference = Reference(checkpoint)
    store_as("FP8 by row", reference.model, tmp_path)
    if not is_right:
        wrong = lambda x, codes, real=grouped.round_to_fp8: real(-x, codes)  # noqa: E731
        monkeypatch.setattr(grouped, "round_to_fp8", wrong)
    engine = start_engine(checkpoint, precision="auto")
    modules = engine.core.executor.runner.loaded.model.modules()
    assert [each.uses_fp8 for each in modules if isinstance(each, Product)] == [is_right] * 4
    names = [loss.partition(":")[0] for loss in lost(engine)]
    assert names == ([] if is_right else ["serving without FP8 arithmetic"])
    assert prompt_error(engine, reference, 140) < TRAITS["bf16" if is_right else "fp16"].bounds[0]


def test_graphs_pass_their_check_where_large_steps_round_to_fp8(tiny, start_engine, monkeypatch):
    def coarse_in_large_steps(model, is_on):
        def hook(layer, inputs):
            return inputs[0].to(torch.float8_e4m3fn).float() if inputs[0].shape[1] > 64 else None

        return bool(model.model.layers[0].mlp.register_forward_pre_hook(hook))

    add_kernels(monkeypatch, DEVICE, fp8=coarse_in_large_steps)
    change_platform(monkeypatch, DEVICE, decode_buckets=(1, 96))
    runner = start_engine(tiny).core.executor.runner
    assert runner.loaded.kernels.fp8 is coarse_in_large_steps
    assert (runner.loaded.fallbacks, runner.graphs["decode"].buckets) == ([], [1, 96])


def test_a_wrong_sampler_kernel_is_dropped_and_the_other_stays(tiny, start_engine, monkeypatch):
    kernels = {"draw": lambda scores, draws: scores.argmax(-1), "penalize": sampling.penalize}
    add_kernels(monkeypatch, DEVICE, **kernels)
    loaded = start_engine(tiny).core.executor.runner.loaded
    (reason,) = loaded.fallbacks
    assert reason.startswith("serving without the draw kernel")
    assert (loaded.kernels.draw, loaded.kernels.penalize) == (table.Kernels.draw, sampling.penalize)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_mixed_graphs_give_the_same_tokens(name, tmp_path, start_engine, monkeypatch):
    checkpoint, settings = save_tiny(tmp_path, name), {"max_sequences": 5, "max_batch_tokens": 64}
    expected = ids(complete(start_engine(checkpoint, eager=True, **settings), mixed_requests()))
    change_platform(monkeypatch, DEVICE, mixed_buckets=(8, 24, 40, 64))
    engine = start_engine(checkpoint, **settings)
    graphs, used = engine.core.executor.runner.graphs["mixed"], set()
    replay = graphs.replay
    monkeypatch.setattr(graphs, "replay", lambda size, flat: used.add(size) or replay(size, flat))
    assert ids(complete(engine, mixed_requests())) == expected
    assert len(used) > 1


if DEVICE == "cuda":

    @pytest.mark.parametrize("precision", ["fp16", "bf16", "int8", "int8-weights"])
    @pytest.mark.parametrize("name", ["llama", "gpt2", "codegen", "mixtral"])
    def test_every_fast_path_holds_and_nothing_compiles_under_traffic(
        name, precision, tmp_path, start_engine, monkeypatch
    ):
        checkpoint, rng, compiled = save_tiny(tmp_path, name), random.Random(0), []
        engine = start_engine(checkpoint, precision=precision)
        runner = engine.core.executor.runner
        assert (runner.loaded.fallbacks, list(runner.graphs)) == ([], ["decode", "mixed"])
        kinds = set(map(type, runner.loaded.model.modules()))
        assert (int8.FusedInt8Matrix in kinds) == ("int8" in precision)
        hook = lambda **details: compiled.append(details["repr"])  # noqa: E731
        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", hook)
        prompts = [rng.choices(range(6, 500), k=rng.randint(2, 100)) for _ in range(80)]
        sampled = {"temperature": 1, "top_p": 0.9, "top_k": 30, "repetition_penalty": 1.2}
        complete(engine, [Request(input_ids=p, max_tokens=len(p) // 4, **sampled) for p in prompts])
        prompt = max(prompts, key=len)
        request = Request(input_ids=prompt, max_tokens=20, return_prompt_log_probs=True)
        ((output,),) = complete(engine, [request])
        assert compiled == []
        tokens = output.prompt[1:] + output.tokens
        expected = Reference(checkpoint).chosen(prompt[:1], [token.id for token in tokens])
        errors = torch.tensor([token.log_prob for token in tokens]) - torch.tensor(expected)
        assert errors.abs().mean() < TRAITS[precision].bounds[0]
