"""Two ranks over gloo, with rank 0 in the test's own process."""

import psutil
import pytest
import torch

from benchmarks.common import free_ports
from tests.engine.test_architectures import ARCHITECTURES
from tests.support.forking import caching_imports
from tests.support.forks import ForkedFollower
from tests.support.reference import Reference
from tests.support.tiny import save_tiny
from triton_lm.api.errors import SetupError
from triton_lm.api.request import Request
from triton_lm.api.settings import Settings
from triton_lm.cli.main import main
from triton_lm.engine.drafts.policy import DraftPolicy
from triton_lm.executor.parallel import supervisor
from triton_lm.frontend.engine import complete, open_engine
from triton_lm.fusions.mlps import GatedMlp
from triton_lm.fusions.projections import Columns
from triton_lm.layers.collectives import collectives
from triton_lm.quantization.quantizer import Quantizer

PROMPTS = [tuple(range(30, 30 + length)) for length in (3, 50, 21)]


@pytest.fixture
def few_buckets():
    """Every rank must record the same buckets, and the followers have them all."""


@pytest.fixture
def forked_followers(monkeypatch):
    monkeypatch.setattr(supervisor, "start_follower", ForkedFollower)


def require_transformers(engine, checkpoint, **asked):
    reference, beams = Reference(checkpoint), asked.get("beam_width", 1)
    rows = complete(engine, [Request(input_ids=p, max_tokens=12, **asked) for p in PROMPTS])
    for prompt, (output, *_) in zip(PROMPTS, rows, strict=True):
        new = [token.id for token in output.tokens]
        assert new == reference.greedy(prompt, 12, num_beams=beams)
        expected = reference.chosen(prompt, new)
        assert [token.log_prob for token in output.tokens] == pytest.approx(expected, abs=2e-4)


@pytest.mark.usefixtures("forked_followers")
def test_a_rank_holds_half_and_keeps_every_fast_path(tmp_path, start_engine, monkeypatch):
    monkeypatch.setattr(DraftPolicy, "is_worth", lambda self, _: self._timer.seconds > 0)
    checkpoint = save_tiny(tmp_path, num_hidden_layers=4, intermediate_size=512)
    settings = {"tensor_parallel": 2, "overlap": "on", "draft_model": checkpoint}
    engine, whole = start_engine(checkpoint, **settings), start_engine(checkpoint).core.executor
    parallel = engine.core.executor.executor
    runner = parallel.runner
    assert (parallel.info.fallbacks, list(runner.graphs)) == ([], ["decode"])
    assert {GatedMlp, Columns} < set(map(type, runner.loaded.model.modules()))
    sizes = [each.loaded.model.get_memory_footprint() for each in (runner, whole.runner)]
    assert sizes[0] < 0.6 * sizes[1]
    assert [layer.kv_heads for layer in runner.cache.layers] == [1] * 4

    before, steps = collectives.copy(), len(engine.core.executor.steps)
    require_transformers(engine, checkpoint)
    steps = len(engine.core.executor.steps) - steps
    assert collectives - before == {"all-reduce": 2 * 4 * steps, "broadcast": steps}
    require_transformers(engine, checkpoint, beam_width=2)
    assert min(engine.core.scheduler.reused_tokens, engine.core.speculation.accepted) > 0
    assert engine.core.executor.overlapped > 0
    # Steps this large need a second broadcast.
    many = [Request(input_ids=(7 + n, 8, 9), max_tokens=2) for n in range(200)]
    expected = complete(start_engine(checkpoint), many)
    assert [o.text for (o,) in complete(engine, many)] == [o.text for (o,) in expected]
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        assert all(
            each.laddr.ip.endswith("127.0.0.1")
            for each in process.net_connections()
            if each.status == "LISTEN"
        )


@pytest.mark.parametrize("name", ["gptj", "codegen", "mixtral"])
@pytest.mark.usefixtures("forked_followers")
def test_a_mixed_batch_gives_transformers_tokens(name, tmp_path, start_engine):
    checkpoint = save_tiny(tmp_path, name)
    engine = start_engine(checkpoint, tensor_parallel=2, max_batch_tokens=32)
    assert engine.core.executor.info.fallbacks == []
    require_transformers(engine, checkpoint)


def test_a_plan_that_gathers_its_outputs_from_a_relative_path(tmp_path, monkeypatch):
    """Triton passes its repository on as it was typed."""
    monkeypatch.chdir(tmp_path)
    checkpoint = save_tiny(tmp_path / "model/weights", "phi3")
    settings = Settings("./weights", precision="fp32", tensor_parallel=2, kv_cache_memory="8MiB")
    with caching_imports(), open_engine(settings, "model") as engine:
        require_transformers(engine, checkpoint)


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("gptj", "int8"),
        ("qwen3_moe", "int8-weights"),
        ("llama", "fp16"),
        ("qwen2", "nf4"),
        ("qwen3_moe", "int4"),
    ],
)
@pytest.mark.usefixtures("forked_followers")
def test_a_narrow_precision_is_as_close_as_on_one_rank(
    name, precision, tmp_path, start_engine, monkeypatch
):
    checkpoint = save_tiny(tmp_path, name)
    as_read = []
    finish = Quantizer.finish

    def measure_and_finish(quantizer, model):
        weights = model.named_parameters()
        as_read.append({key.replace(".part", "") for key, weight in weights if weight.numel()})
        finish(quantizer, model)

    monkeypatch.setattr(Quantizer, "finish", measure_and_finish)
    expected = torch.tensor(Reference(checkpoint).chosen(PROMPTS[1][:1], PROMPTS[1][1:]))
    errors, sizes = [], []
    for ranks in (1, 2):
        engine = start_engine(checkpoint, tensor_parallel=ranks, precision=precision)
        assert engine.core.executor.info.fallbacks == []
        ((output,),) = complete(engine, [Request(input_ids=PROMPTS[1], max_tokens=0)])
        got = torch.tensor([token.log_prob for token in output.prompt[1:]])
        errors.append((got - expected).abs().median())
        sizes.append(engine.core.executor.runner.loaded.model.get_memory_footprint())
    assert errors[1] < 2 * errors[0]
    assert sizes[1] < sizes[0]
    assert as_read[1] == as_read[0]  # so a rank too has rounded each weight as it read it


def test_a_rank_that_never_joins_fails_the_load_by_its_number(tiny, start_engine):
    (port,), before = free_ports(1), psutil.Process().children()
    with pytest.raises(SetupError, match="rank 1 did not join within 1 seconds"):
        start_engine(
            tiny, tensor_parallel=2, local_ranks=1, rank_address=f"127.0.0.1:{port}", join_timeout=1
        )
    assert psutil.Process().children() == before


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        ("gpt2", "2", "transformers has no plan that splits the attention and MLPs of gpt2"),
        ("cohere", "2", "plan for cohere does not fit this checkpoint's config"),
        ("t5", "2", "cannot split t5's encoder or recurrent layers"),
        ("mamba2", "2", "cannot split mamba2's encoder or recurrent layers"),
        ("minimax", "2", "cannot split minimax's encoder or recurrent layers"),
        ("llama", "4", "the model's 2 key value heads do not divide among 4 ranks"),
        ("llama", "3", "do not divide among 3 ranks"),
        ("codegen", "8", "4 groups of heads do not divide among 8 ranks"),
        ("llama", "2 --lora a=/b", "cannot be used with lora"),
        ("llama", "2 --device-map balanced", "cannot be used with a device_map"),
        ("llama", "2 --local-ranks 1", "need both rank_address and a local_ranks"),
        ("llama", "2 --local-ranks 3", "local_ranks must be at most tensor_parallel"),
        ("llama", "2 --local-ranks 1 --rank-address 0.0.0.0:9", "one machine's name or address"),
    ],
)
def test_build_refuses_what_cannot_be_split(model, flags, message, tmp_path, capsys):
    options = {"use_qk_norm": True} if model == "cohere" else ARCHITECTURES.get(model, {})
    checkpoint = save_tiny(tmp_path / "m", model, **options)
    words = ["build", checkpoint, "--output", str(tmp_path / "out"), "--tensor-parallel"]
    assert main([*words, *flags.split()]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.usefixtures("forked_followers")
def test_the_load_too_refuses_a_plan_that_does_not_fit(tmp_path, start_engine):
    with pytest.raises(SetupError, match="plan for doge does not fit this checkpoint's config"):
        start_engine(save_tiny(tmp_path, "doge"), tensor_parallel=2)
