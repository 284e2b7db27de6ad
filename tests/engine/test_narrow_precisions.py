"""fp16, bf16 and int8: on the tuned CPU path, and in the 16-bit arithmetic that a GPU uses."""

import logging
import random
from copy import deepcopy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

from tests.engine.test_architectures import ARCHITECTURES, DOGE, PACKED
from tests.support.instruction_sets import use_torchs_products
from tests.support.reference import SMOL, Reference, auto_model
from tests.support.tiny import byte_level_tokenizer, save_tiny, tiny_model
from triton_lm.api.errors import SetupError
from triton_lm.api.request import Request
from triton_lm.executor.startup import build
from triton_lm.frontend.engine import complete
from triton_lm.fusions import FUSIONS
from triton_lm.fusions.mlps import GatedMlp
from triton_lm.fusions.norms import Norm
from triton_lm.kernels.cpu import attention as cpu
from triton_lm.kernels.cpu import library
from triton_lm.kernels.cpu.library import Kind
from triton_lm.kernels.cpu.matrix import PanelMatrix
from triton_lm.kernels.reference import attention as reference
from triton_lm.kernels.reference.matrix import Int8Matrix
from triton_lm.layers.edits import Edits
from triton_lm.layers.linear import Linear
from triton_lm.loading import self_check
from triton_lm.loading.loaded import LoadedModel
from triton_lm.quantization.precision import TRAITS
from triton_lm.quantization.quantizer import Quantizer

pytestmark = pytest.mark.skipif(library.load() is None, reason="needs gcc and AVX2")
NARROW = ["fp16", "bf16", "int8", "int8-weights"]
PROMPT = random.Random(0).choices(range(6, 500), k=40)


def scores(engine, *prompts):
    """The log-probabilities of the first prompt's tokens and of six more, and all those tokens."""
    requests = [
        Request(input_ids=tuple(p), max_tokens=6, ignore_eos=True, return_prompt_log_probs=True)
        for p in prompts
    ]
    (output,), *_ = complete(engine, requests)
    tokens = output.prompt[1:] + output.tokens
    return torch.tensor([token.log_prob for token in tokens]), [token.id for token in tokens]


def errors(engine, expected):
    got, tokens = scores(engine, PROMPT)
    return (got - torch.tensor(expected.chosen(PROMPT[:1], tokens))).abs()


def llm_int8(checkpoint):
    config = BitsAndBytesConfig(load_in_8bit=True)
    read = auto_model(AutoConfig.from_pretrained(checkpoint)).from_pretrained
    return read(checkpoint, quantization_config=config, device_map="cpu")


def count(model, kind):
    return sum(type(module) is kind for module in model.modules())


@pytest.mark.parametrize("precision", NARROW)
@pytest.mark.parametrize("name", ["llama", "codegen", "gpt2", "falcon"])
def test_the_whole_tuned_path_is_used_and_rows_are_independent(
    name, precision, tmp_path, start_engine
):
    checkpoint = save_tiny(tmp_path, name)
    engine = start_engine(checkpoint, precision=precision, device_map="cpu", prefix_cache=False)
    runner = engine.core.executor.runner
    assert (runner.name, runner.loaded.fallbacks) == ("packed", [])
    assert runner.graphs
    assert runner.cache.attention_functions == {cpu.attend}
    bf16 = torch.bfloat16 if library.load().instruction_set.has_bf16 else torch.int16
    stored = {"fp16": torch.int16, "bf16": bf16}.get(precision, torch.int8)
    products = [m.matrix.panels.dtype for m in runner.loaded.model.modules() if type(m) is Linear]
    assert products[:-1] == [stored] * 8
    assert errors(engine, Reference(checkpoint)).mean() < TRAITS[precision].bounds[0]
    alone, crowded = scores(engine, PROMPT), scores(engine, PROMPT, PROMPT[::-1], [9] * 70)
    assert alone[1] == crowded[1]
    assert (alone[0] - crowded[0]).abs().max() < 1e-5


@pytest.mark.parametrize("name", ["gemma2", "opt", "mixtral", "gpt_oss", "deepseek_v3"])
def test_half_precision_keeps_embeddings_and_experts_in_16_bits(name, tmp_path, start_engine):
    # The kernels pad a matrix to a multiple of 64, which only a tiny model would notice.
    sizes = {"intermediate_size": 128, "moe_intermediate_size": 64}
    checkpoint = save_tiny(tmp_path, name, **PACKED[name] | sizes)
    engine = start_engine(checkpoint, precision="fp16", device_map="cpu")
    assert engine.core.executor.runner.loaded.fallbacks == []
    assert errors(engine, Reference(checkpoint)).mean() < 0.02
    whole = Reference(checkpoint).model.get_memory_footprint()
    assert engine.core.executor.runner.loaded.model.get_memory_footprint() < 0.6 * whole


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_half_precision_cache_holds_twice_the_tokens(tiny, start_engine, precision):
    wide, half = (start_engine(tiny, precision=p, device_map="cpu") for p in ("fp32", precision))
    assert half.core.executor.info.cache.num_blocks == 2 * wide.core.executor.info.cache.num_blocks
    assert {layer.keys.dtype for layer in half.core.executor.runner.cache.layers} == {
        TRAITS[precision].dtype
    }


@pytest.mark.parametrize(
    ("stored", "precision", "cached"),
    [
        (torch.bfloat16, "int8", torch.bfloat16),
        (torch.float16, "int4", torch.float16),
        (torch.float32, "int8", torch.float32),
        (torch.float16, "fp32", torch.float32),
    ],
)
def test_a_rounded_models_cache_is_as_wide_as_its_checkpoint(
    stored, precision, cached, tmp_path, start_engine
):
    checkpoint = save_tiny(tmp_path)
    Reference(checkpoint, stored).model.save_pretrained(checkpoint)
    engine = start_engine(checkpoint, precision=precision, device_map="cpu")
    assert engine.core.executor.info.fallbacks == []
    assert {layer.keys.dtype for layer in engine.core.executor.runner.cache.layers} == {cached}
    assert errors(engine, Reference(checkpoint)).mean() < TRAITS[precision].bounds[0]


def test_a_fallback_model_keeps_16_bits_and_is_reported(tmp_path, start_engine, caplog):
    checkpoint = save_tiny(tmp_path, "doge", **DOGE)
    engine = start_engine(checkpoint, precision="fp16", device_map="cpu")
    (reason,) = engine.core.executor.runner.loaded.fallbacks
    assert reason.startswith("using the fallback runner, one request at a time, for doge: ")
    assert ("triton_lm", logging.WARNING, reason) in caplog.record_tuples
    assert {each.dtype for each in engine.core.executor.runner.loaded.model.parameters()} == {
        torch.float16
    }
    assert errors(engine, Reference(checkpoint)).mean() < TRAITS["fp16"].bounds[0]


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_stored_int8_multiplies_bitsandbytes_own_codes_and_scales(
    name, tmp_path, start_engine, monkeypatch
):
    checkpoint = save_tiny(tmp_path / "floats", name)
    stock = llm_int8(checkpoint)
    stored = tmp_path / "int8"
    stock.save_pretrained(stored)
    byte_level_tokenizer().save_pretrained(stored)
    expected = Reference(checkpoint)
    for path, codes in stock.named_parameters():
        if codes.dtype == torch.int8:
            weight = codes.data * codes.SCB[:, None] / 127
            expected.model.get_parameter(path).data = weight.T if name == "gpt2" else weight
    # The kernel rounds activations to int16, which moves each product by about 1e-4 of its size.
    rounding = start_engine(stored, precision="int8", device_map="cpu")
    assert errors(rounding, expected).max() < 2e-3
    use_torchs_products(monkeypatch)
    exact = start_engine(stored, precision="int8", device_map="cpu")
    assert errors(exact, expected).max() < 1e-4


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5"])
def test_int8_rounds_the_layers_that_bitsandbytes_does_and_no_worse(
    name, tmp_path, start_engine, monkeypatch
):
    monkeypatch.setattr(build, "add_fast_paths", lambda runner, check: None)
    checkpoint = save_tiny(tmp_path, name, **ARCHITECTURES[name])
    engine = start_engine(checkpoint, precision="int8", device_map="cpu")
    modules = engine.core.executor.runner.loaded.model.named_modules()
    ours = {path.removesuffix(".matrix"): m for path, m in modules if type(m) is Int8Matrix}
    weights = llm_int8(checkpoint).named_parameters()
    theirs = {key.removesuffix(".weight"): w for key, w in weights if w.dtype == torch.int8}
    assert ours.keys() == theirs.keys() != set()
    floats = Reference(checkpoint).model
    for path, codes in theirs.items():
        weight = floats.get_submodule(path).weight
        weight = weight.T if name == "gpt2" else weight
        their_error = (codes.data * codes.SCB[:, None] / 127 - weight).norm()
        assert (ours[path].codes[:, 0].int() - codes.data).abs().max() <= 1
        assert (ours[path].dense(torch.float32) - weight).norm() < 1.01 * their_error


@pytest.mark.parametrize("precision", ["int8", "int8-weights"])
@pytest.mark.parametrize(("name", "layers"), [("llama", 14), ("gpt2", 8)])
def test_linear_layers_are_rounded_as_they_are_read(
    name, layers, precision, tmp_path, start_engine, monkeypatch
):
    finish = Quantizer.finish
    rounded = {}

    def watched(self, model):
        for path, module in model.named_modules():
            if type(module) is Linear:
                rounded[path] = deepcopy(module)
        finish(self, model)

    monkeypatch.setattr(Quantizer, "finish", watched)
    checkpoint = save_tiny(tmp_path, name)
    start_engine(checkpoint, precision=precision, device_map="cpu")
    assert len(rounded) == layers
    floats = Reference(checkpoint).model
    for path, layer in rounded.items():
        original = floats.get_submodule(path)
        x = torch.randn(3, layer.matrix.inputs, generator=torch.Generator().manual_seed(0))
        assert (layer(x) - original(x)).norm() < 0.01 * original(x).norm()


def test_int8_weights_load_on_a_split_map(tiny, tmp_path, start_engine):
    parts = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
    places = ", ".join(f'"{part}": "cpu"' for part in parts)
    engine = start_engine(
        tiny,
        precision="int8-weights",
        device_map=f'{{{places}, "model.layers.1": "disk"}}',
        offload_folder=str(tmp_path),
    )
    modules = engine.core.executor.runner.loaded.model.modules()
    # The layer that stays has four products once they are merged, and the head is one more.
    assert [m.kind for m in modules if type(m) is PanelMatrix] == [Kind.INT8] * (4 + 1)
    assert errors(engine, Reference(tiny)).mean() < TRAITS["int8-weights"].bounds[0]


def test_int8_weights_need_room_only_for_the_quantized_model(tiny, start_engine):
    with pytest.raises(SetupError, match="too little"):
        start_engine(tiny, max_memory="cpu=400KiB")
    engine = start_engine(tiny, precision="int8-weights", max_memory="cpu=400KiB")
    assert engine.core.executor.runner.loaded.places == ["cpu"]


def test_the_check_allows_the_rounding_that_the_stock_cache_shows(start_engine, monkeypatch):
    """LLM.int8 moves SmolLM2's logits by about 0.1 on a GPU, and by half of that here."""
    monkeypatch.setattr(self_check, "_LLM_INT8_NOISE", 0.04)
    # fp32 holds these sums exactly. Without VNNI, torch's own product takes half a minute here.
    monkeypatch.setattr(torch, "_int_mm", lambda a, b: (a.float() @ b.float()).int())
    runner = start_engine(SMOL, precision="int8", eager=True).core.executor.runner
    assert (runner.name, runner.loaded.fallbacks) == ("packed", [])


def test_rounding_excuses_neither_a_wrong_kernel_nor_a_model_that_is_not_causal(
    tiny, tmp_path, start_engine, monkeypatch
):
    with pytest.raises(SetupError, match="not causal"):
        start_engine(save_tiny(tmp_path, "bert"), precision="fp16", eager=True)
    monkeypatch.setattr(cpu, "attend", lambda *a: reference.attend(*a) / 2)
    runner = start_engine(tiny, precision="bf16", device_map="cpu").core.executor.runner
    (reason,) = runner.loaded.fallbacks
    assert "without the attention kernel: the logits differ from the stock model's" in reason
    assert runner.cache.attention_functions == {reference.attend}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@torch.no_grad()
def test_16_bit_arithmetic_fuses_gemmas_norms_and_mlps_that_can_overflow(dtype):
    model, ids = tiny_model("gemma2").to(dtype), torch.tensor([PROMPT])
    for layer in model.model.layers:
        layer.mlp.up_proj.weight.mul_(50)
        loud = layer.mlp(torch.full((64,), 60, dtype=dtype))
        assert loud.isfinite().all() == (dtype == torch.bfloat16)
    expected = model(ids).logits[0]
    for fuse in FUSIONS.values():
        fuse(LoadedModel(model, None, dtype, 128, ids.device, ["cpu"]), Edits())
    assert (count(model, GatedMlp), count(model, Norm)) == (2, 9)
    assert self_check.relative_error(model(ids).logits[0], expected) < 8 * torch.finfo(dtype).eps


@torch.no_grad()
def test_large_weights_do_not_hide_the_one_that_gemmas_norm_adds():
    model = tiny_model("gemma2").bfloat16()
    model.model.norm.weight.fill_(5)[::16] = 300
    x = torch.randn(2, 64).bfloat16()
    expected = model.model.norm(x)
    FUSIONS["fused norms"](LoadedModel(model, None, x.dtype, 128, x.device, ["cpu"]), Edits())
    assert type(model.model.norm) is Norm
    assert torch.allclose(model.model.norm(x), expected, rtol=0.01)


def test_no_load_fetches_kernels_from_the_hub(tiny, start_engine, monkeypatch):
    stock, seen = AutoModelForCausalLM.from_pretrained, []

    def watched(*args, **kwargs):
        seen.append(kwargs.get("use_kernels"))
        return stock(*args, **kwargs)

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", watched)
    for precision in TRAITS:
        start_engine(tiny, precision=precision, eager=True)
    assert seen == [False] * len(TRAITS)
