"""Quantized checkpoints, whose layers other libraries pack."""

import json
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pytest
import torch
from peft import PeftModel

from tests.engine.test_adapters import adapt, largest_error
from tests.engine.test_narrow_precisions import errors
from tests.engine.test_published_checkpoints import VISION_LANGUAGE
from tests.support import quantized
from tests.support.auto_round_packers import GROUP
from tests.support.forks import FORKS, ForkedFollower
from tests.support.instruction_sets import use_torchs_products
from tests.support.loras import save_lora
from tests.support.platforms import add_kernels
from tests.support.quantized import EVERY_EXPERT, FORMATS, GPTQ
from tests.support.reference import Reference
from tests.support.server import build
from tests.support.tiny import save_tiny, sentencepiece_tokenizer
from triton_lm.api.errors import SetupError
from triton_lm.api.request import Request
from triton_lm.cli import verify
from triton_lm.cli.main import main
from triton_lm.engine.drafts.policy import DraftPolicy
from triton_lm.executor.parallel import supervisor
from triton_lm.frontend.engine import complete
from triton_lm.kernels.reference.grouped import Code
from triton_lm.kernels.reference.matrix import Matrix
from triton_lm.loading import loader
from triton_lm.quantization.prequantized.codes import Codes, as_matrix
from triton_lm.quantization.prequantized.layouts import unpack

PROMPT = tuple(range(30, 50))
ROUNDING = 5e-3  # of a logprob, since the CPU's kernels round activations to int16


@pytest.fixture(scope="module")
def save_quantized():
    with ProcessPoolExecutor(1, FORKS) as process:
        yield partial(quantized.save_quantized, process=process)


@pytest.fixture
def start_exact(start_engine, monkeypatch):
    """Its products round nothing, so any wrong weight shows."""
    use_torchs_products(monkeypatch)
    return partial(start_engine, precision="auto", device_map="cpu")


def model_of(engine):
    return engine.core.executor.runner.loaded.model


def bits_per_weight(engine, within="layers"):
    modules = model_of(engine).named_modules()
    matrices = [m for path, m in modules if isinstance(m, Matrix) and within in path]
    held = sum(x.nbytes for matrix in matrices for x in matrix.state_dict().values())
    return 8 * held / sum(matrix.outputs * matrix.inputs for matrix in matrices)


@pytest.mark.parametrize("form", [form for form in FORMATS if form != "gpt-oss"])
def test_each_format_gives_its_own_weights_and_stays_quantized(
    form, tmp_path, start_exact, save_quantized
):
    reference = save_quantized(
        tmp_path, "qwen2", form, intermediate_size=128, num_key_value_heads=4
    )
    engine = start_exact(tmp_path)
    _, config, bits = FORMATS[form]
    name = config.get("quant_method", "modelopt").replace("bitsandbytes", "nf4")
    assert (engine.core.executor.info.precision, engine.core.executor.info.fallbacks) == (name, [])
    assert errors(engine, reference).max() < 1e-4
    assert bits <= bits_per_weight(engine) < bits + 1.5


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("mixtral", "awq"),
        ("qwen3_moe", "fp8 by block"),
        ("qwen3_moe", "modelopt nvfp4"),
        ("mixtral", "nf4 twice"),  # 96 inputs, so its blocks of 64 run on into the next row
        ("mistral3", "w4a16"),
    ],
)
def test_experts_and_renamed_layers_find_their_rows(
    name, form, tmp_path, start_exact, save_quantized
):
    reference = save_quantized(tmp_path, name, form, **VISION_LANGUAGE.get(name, {}))
    engine = start_exact(tmp_path)
    assert engine.core.executor.info.fallbacks == []
    assert bits_per_weight(engine) < FORMATS[form][2] + 2
    assert errors(engine, reference).max() < 1e-4


def test_gpt_oss_stays_in_mxfp4_and_is_placed_by_that_size(
    tmp_path, start_exact, save_quantized, monkeypatch
):
    reference = save_quantized(tmp_path, "gpt_oss", "gpt-oss", intermediate_size=256)
    sizes = []
    place = loader.place
    monkeypatch.setattr(loader, "place", lambda *args: sizes.append(args[2]) or place(*args))
    engine = start_exact(tmp_path, max_memory="cpu=1MiB")
    assert reference.model.get_memory_footprint() > 1 << 20
    assert engine.core.executor.info.fallbacks == []
    assert errors(engine, reference).max() < 1e-4
    assert bits_per_weight(engine, "experts") == 4.5
    assert sizes == [pytest.approx(model_of(engine).get_memory_footprint(), rel=0.02)]


@pytest.mark.parametrize(("name", "form"), [("qwen2", "gptq desc_act"), ("gpt_oss", "gpt-oss")])
@pytest.mark.parametrize("few_buckets", [None])  # the follower records them all
def test_two_ranks_share_a_quantized_checkpoint(
    name, form, tmp_path, start_engine, save_quantized, monkeypatch
):
    monkeypatch.setattr(supervisor, "start_follower", ForkedFollower)
    reference = save_quantized(tmp_path, name, form, **EVERY_EXPERT)
    engine = start_engine(tmp_path, precision="auto", tensor_parallel=2)
    assert engine.core.executor.info.fallbacks == []
    on_one_rank = errors(start_engine(tmp_path, precision="auto"), reference).mean()
    assert errors(engine, reference).mean() < 2 * on_one_rank < ROUNDING


@pytest.mark.parametrize("num_ranks", [1, 2, 4, 8])
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_rank_gets_its_inputs_wherever_the_groups_end(num_ranks, shuffled):
    torch.manual_seed(0)
    groups = (torch.randperm(1408) if shuffled else torch.arange(1408)) // 128
    codes = torch.randint(16, (8, 1408), dtype=torch.uint8)
    scales = torch.rand(8, 11).half()
    zeros = torch.randint(-8, 8, (8, 11))
    expected = (codes.float() - 8 - zeros[:, groups]) * scales[:, groups]
    count = 1408 // num_ranks
    for inputs in (slice(start, start + count) for start in range(0, 1408, count)):
        matrix = as_matrix(Codes(Code.INT4, codes, groups, scales, zeros).inputs(inputs))
        assert torch.equal(matrix.dense(torch.float32), expected[:, inputs])
        assert (matrix.group % 16, matrix.scales.dtype) == (0, torch.float16)
        assert matrix.columns <= (2 * count if shuffled else count + 127)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(("form", "use_dora"), [("gptq desc_act", False), ("nvfp4", True)])
def test_an_adapter_stays_beside_the_codes(form, use_dora, tmp_path, start_exact, save_quantized):
    reference = save_quantized(tmp_path / "base", "qwen2", form)
    reference.model.save_pretrained(tmp_path / "floats")
    targets = ["q_proj", "down_proj", "lm_head"]
    adapted = adapt(tmp_path / "floats", tmp_path / "a", target_modules=targets, use_dora=use_dora)
    engine = start_exact(tmp_path / "base", adapter=str(tmp_path / "a"))
    assert engine.core.executor.info.fallbacks == []
    assert largest_error(engine, adapted) < 1e-4 < 0.01 < largest_error(engine, reference.model)
    assert bits_per_weight(engine) < 6


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_parameters": ["experts.down_proj"]}, r"experts.*lora_A.weight changes quantized"),
        ({"modules_to_save": ["o_proj"]}, "o_proj.weight changes quantized weights"),
        ({"layer_replication": [(0, 2), (1, 2)]}, "layer_replication copies quantized layers"),
        ({"init_lora_weights": "olora"}, "olora, rewrites quantized weights"),
    ],
)
def test_an_adapter_that_changes_the_codes_is_refused(
    options, message, tmp_path, start_exact, save_quantized
):
    save_quantized(tmp_path / "base", "qwen3_moe", "mxfp4").model.save_pretrained(tmp_path / "f")
    adapt(tmp_path / "f", tmp_path / "a", target_modules=["q_proj"], **options)
    with pytest.raises(SetupError, match=message):
        start_exact(tmp_path / "base", adapter=str(tmp_path / "a"))


def test_a_lora_and_a_quantized_draft_serve_a_quantized_model(
    tmp_path, start_engine, save_quantized, monkeypatch
):
    monkeypatch.setattr(DraftPolicy, "is_worth", lambda self, _: self._timer.seconds > 0)
    reference = save_quantized(tmp_path / "base", "llama", "gptq desc_act")
    reference.model.save_pretrained(tmp_path / "floats")
    reference.tokenizer.save_pretrained(tmp_path / "floats")
    lora = save_lora(tmp_path / "floats", tmp_path / "a")
    settings = {"precision": "auto", "lora": (lora,), "draft_model": str(tmp_path / "base")}
    engine = start_engine(tmp_path / "base", **settings)
    assert engine.core.executor.info.fallbacks == []
    for name in ("", "a"):
        if name:
            PeftModel.from_pretrained(reference.model, lora.source)
        ((output,),) = complete(engine, [Request(input_ids=PROMPT, max_tokens=24, lora_name=name)])
        expected = reference.chosen(PROMPT, [token.id for token in output.tokens])
        assert [token.log_prob for token in output.tokens] == pytest.approx(expected, abs=ROUNDING)
    assert engine.core.speculation.accepted > 0


@pytest.mark.usefixtures("few_buckets")
def test_verify_dequantizes_and_reports_what_quantizing_cost(
    tmp_path, save_quantized, capsys, monkeypatch
):
    monkeypatch.setattr(verify, "PASSAGES", verify.PASSAGES[:2])
    rounded = save_quantized(tmp_path / "m", "gpt_oss", "gpt-oss", **EVERY_EXPERT)
    original = save_tiny(tmp_path / "original", "gpt_oss", **EVERY_EXPERT)
    build(tmp_path / "out", tmp_path / "m", "--device-map", "cpu", "--kv-cache-memory", "8MiB")
    measures = verify.measure(tmp_path / "out/m", original=original)
    assert measures.by_lora[""].max_error < ROUNDING
    passages = [rounded.encode(text)[:64] for text in verify.PASSAGES]
    for model, got in (
        (rounded, measures.cost.perplexity),
        (Reference(original), measures.cost.reference_perplexity),
    ):
        scores = torch.tensor([model.chosen(ids[:1], ids[1:]) for ids in passages])
        assert got == pytest.approx(scores.mean().neg().exp().item(), rel=1e-3)
    assert 0.3 < measures.cost.agreement < 1

    other = save_tiny(tmp_path / "other", tokenizer=sentencepiece_tokenizer())
    for wrong, message in ((tmp_path / "m", "is quantized too"), (other, "another vocabulary")):
        assert main(["verify", str(tmp_path / "out/m"), "--original", str(wrong)]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("bits", [4, 8])
def test_gptq_zero_points_of_0_borrow_from_their_neighbours(bits):
    """GPTQModel writes version 1 by subtracting a one in each field from the whole word."""
    zeros = torch.randint(2**bits, (4, 64), generator=torch.Generator().manual_seed(0))
    zeros[0], zeros[1, ::3], zeros[2, 1::2], zeros[2, ::2] = 0, 0, 1, 0
    places = 2 ** torch.arange(0, 32, bits)
    words = ((zeros - 1).unflatten(1, (-1, len(places))) * places).sum(-1).int()
    qweight = torch.zeros(4 * bits, 64, dtype=torch.int32)
    parts = {"qweight": qweight, "qzeros": words, "scales": torch.ones(4, 64)}
    layer = unpack(parts, GPTQ | {"bits": bits})
    assert torch.equal(as_matrix(layer).dense(torch.float32)[:, ::GROUP], -zeros.T.float())


def test_a_quantized_router_and_embedding_become_floats(tmp_path, start_exact, save_quantized):
    layers = r"(_proj|gate|embed_tokens|lm_head)\.weight"
    reference = save_quantized(tmp_path, "qwen3_moe", "w4a16", layers=layers)
    assert errors(start_exact(tmp_path), reference).max() < 1e-4


def test_what_would_be_read_wrongly_is_refused_by_name(tmp_path, start_engine, save_quantized):
    divisors = {"model.layers.0.mlp.act.scales": torch.full((96,), 2.0)}
    save_quantized(tmp_path / "a", "llama", "awq", divisors)
    with pytest.raises(SetupError, match="requires gptqmodel"):
        start_engine(tmp_path / "a", precision="auto")
    save_quantized(tmp_path / "c", "llama", "fp8 by row")
    config = json.loads((file := tmp_path / "c/config.json").read_text())
    config["compression_config"] = config.pop("quantization_config")
    file.write_text(json.dumps(config))
    with pytest.raises(SetupError, match=r"weight_scale shows, but .* no quantization_config"):
        start_engine(tmp_path / "c", precision="auto")
    save_quantized(tmp_path / "b", "llama", "awq")
    config = json.loads((file := tmp_path / "b/config.json").read_text())
    file.write_text(json.dumps(config | {"intermediate_size": 128}))
    with pytest.raises(SetupError, match=r"gate_proj is \[96, 64\], and config.json makes it"):
        start_engine(tmp_path / "b", precision="auto")
    smoothing = {"model.layers.0.mlp.up_proj.pre_quant_scale": torch.full((64,), 2.0)}
    save_quantized(tmp_path / "d", "llama", "modelopt nvfp4", smoothing)
    with pytest.raises(SetupError, match="pre_quant_scale is no part of a format"):
        start_engine(tmp_path / "d", precision="auto")


@pytest.mark.parametrize(("form", "expected"), [("fp8 by block", [True]), ("fp8 by row", [])])
def test_fp8_arithmetic_is_not_for_a_checkpoint_that_quantized_only_its_weights(
    form, expected, tmp_path, save_quantized, start_engine, monkeypatch
):
    switched = []
    kernels = {"matmul": lambda matrix, dtype: matrix, "fp8": lambda _, on: switched.append(on)}
    add_kernels(monkeypatch, "cpu", **kernels)
    save_quantized(tmp_path, "llama", form, num_hidden_layers=1)
    start_engine(str(tmp_path), precision="auto", device_map="cpu")
    assert switched == expected
