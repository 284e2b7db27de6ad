"""A draft head gives the logits of its plain forward, and changes only the number of steps."""

import json
import logging
import random
import shutil
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from tests.engine.test_architectures import ARCHITECTURES
from tests.engine.test_draft_models import SHAPINGS, always, drafter, tokens  # noqa: F401
from tests.support import quantized
from tests.support.forks import ForkedFollower
from tests.support.heads import ANSWER, PROMPTS, Eagle, Mtp
from tests.support.loras import peft_reference, save_lora
from tests.support.platforms import change_platform
from tests.support.tiny import save_tiny
from triton_lm.api.errors import SetupError
from triton_lm.api.request import Request
from triton_lm.engine.drafts.head import DraftHead
from triton_lm.engine.drafts.lookup import PromptLookup
from triton_lm.engine.drafts.policy import DraftPolicy
from triton_lm.executor.cache_spec import PagedSpec
from triton_lm.executor.parallel import supervisor
from triton_lm.frontend.engine import complete

pytestmark = pytest.mark.usefixtures("always")
TAUGHT = [Request(input_ids=prompt, max_tokens=ANSWER, ignore_eos=True) for prompt in PROMPTS]
GUIDE = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "([a-m]{3} [n-z]+,){9}"}
PARTS = ("model.embed_tokens", "model.layers.1", "model.norm", "model.rotary_emb", "lm_head")
OFFLOADED = json.dumps(dict.fromkeys(PARTS, "cpu") | {"model.layers.0": "disk"})


@pytest.fixture
def few_buckets(monkeypatch):
    change_platform(monkeypatch, "cpu", decode_buckets=(2, 9))


@pytest.fixture(autouse=True)
def no_lookup(monkeypatch):
    monkeypatch.setattr(PromptLookup, "propose", lambda _, requests: [[] for _ in requests])
    monkeypatch.setattr(PromptLookup, "learn", None)


def with_mtp(folder, model_type="glm4_moe", **overrides):
    return Mtp(save_tiny(folder, model_type, **ARCHITECTURES.get(model_type, {}) | overrides))


@pytest.fixture(scope="module")
def mtp(tmp_path_factory):
    return with_mtp(tmp_path_factory.mktemp("mtp")).train_on_answers().save()


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("deep"), num_hidden_layers=7)


def require_plain_drafts(engine, head, requests, monkeypatch):
    """The output is transformers', and each draft is what the head's plain forward gives."""
    proposer, drafts = drafter(engine), []
    step = proposer._step

    def noting(sequences, is_first):
        output = step(sequences, is_first)
        for sequence, *result in zip(sequences, output.token_ids, output.log_probs, strict=True):
            drafts.append((list(sequence.tokens), list(sequence.drafts), *result))
        return output

    with monkeypatch.context() as patch:
        patch.setattr(proposer, "_step", noting)
        rows = complete(engine, requests)
    for request, (output,) in zip(requests, rows, strict=True):
        new = [token.id for token in output.tokens]
        log_probs = head.reference.log_probs([*request.input_ids, *new[:-1]], request.max_tokens)
        assert new == log_probs.argmax(-1).tolist()
    assert {len(earlier) for _, earlier, _, _ in drafts} > {0}
    for known, earlier, token, log_prob in drafts[:: len(drafts) // 12 + 1]:
        best, best_token = head.log_probs(known, earlier).max(0)
        assert (token, log_prob) == (best_token, pytest.approx(float(best), abs=1e-3))


def asking(*lengths, count=12):
    prompts = (tuple(range(100, 100 + length)) for length in lengths)
    return [Request(input_ids=prompt, max_tokens=count, ignore_eos=True) for prompt in prompts]


@pytest.mark.parametrize(
    "model_type",
    [
        "deepseek_v3",
        "qwen3",  # Qwen's layout, without recurrent layers
        "qwen3_5_text",
        "qwen3_next",
    ],
)
def test_its_own_head_drafts_as_transformers_does(model_type, tmp_path, start_engine, monkeypatch):
    head = with_mtp(tmp_path, model_type).save()
    engine = start_engine(tmp_path, max_batch_tokens=20, speculative_tokens=3)
    executor = engine.core.executor
    assert executor.info.fallbacks == []
    assert list(executor.head.runner.graphs) == list(executor.head._writer.graphs) == ["decode"]
    require_plain_drafts(engine, head, asking(45), monkeypatch)
    require_plain_drafts(engine, head, asking(40, 3), monkeypatch)
    assert engine.core.scheduler.reused_tokens == 32


def test_transformers_reads_the_layout_that_these_tests_write(mtp):
    model = mtp.reference.model
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2\."]
    read = MtpModel.from_pretrained(model).layers.state_dict()
    assert all(x.equal(read[name]) for name, x in mtp.stock.layers.state_dict().items())


def test_a_trained_head_is_accepted_through_preemption_and_a_resize(mtp, start_engine, monkeypatch):
    engine = start_engine(mtp.checkpoint, speculative_tokens=2)
    executor = engine.core.executor
    executor.resize_cache(replace(executor.info.cache, num_blocks=6))
    engine.core.scheduler.start_over(engine.core.empty_cache())
    require_plain_drafts(engine, mtp, TAUGHT, monkeypatch)
    assert engine.core.scheduler.preemptions > 0
    assert drafter(engine).accepted > 30


def test_a_trained_eagle_is_accepted(deep, tmp_path, start_engine, monkeypatch):
    head = Eagle(deep).train_on_answers()
    folder = head.save(tmp_path / "head")
    engine = start_engine(deep, draft_model=folder, max_batch_tokens=16, speculative_tokens=2)
    assert engine.core.executor.info.fallbacks == []
    require_plain_drafts(engine, head, TAUGHT + asking(5), monkeypatch)
    assert drafter(engine).accepted > 30


def test_an_eagle_of_speculators_has_options(tiny, tmp_path, start_engine, monkeypatch):
    head = Eagle(tiny, layers=(1, 0, 1), norm_before_residual=True, embeds=True)
    folder = head.save(tmp_path / "head", "speculators")
    engine = start_engine(tiny, draft_model=folder, speculative_tokens=2, eager=True)
    require_plain_drafts(engine, head, asking(20), monkeypatch)


def test_it_drafts_beside_sliding_windows_and_for_a_lora(tmp_path, start_engine, monkeypatch):
    checkpoint = save_tiny(tmp_path / "windows", "mistral", max_position_embeddings=512)
    head = Eagle(checkpoint, layers=(1, 1, 0))
    folder = head.save(tmp_path / "head", "specforge")
    lora = save_lora(checkpoint, tmp_path / "lora")
    engine = start_engine(checkpoint, draft_model=folder, speculative_tokens=2, lora=(lora,))
    assert engine.core.executor.info.cache.num_groups > 1
    require_plain_drafts(engine, head, asking(200), monkeypatch)
    ((output,),) = complete(engine, [replace(TAUGHT[0], max_tokens=8, lora_name="lora")])
    expected = peft_reference(checkpoint, lora).greedy(PROMPTS[0], 8, eos_token_id=None)
    assert [token.id for token in output.tokens] == expected


def test_the_output_is_the_same_as_without_it(mtp, start_engine):
    drafted = start_engine(
        mtp.checkpoint, overlap="on", kv_cache_memory="96KiB", speculative_tokens=3
    )
    plain, rng = start_engine(mtp.checkpoint, speculative_tokens=0), random.Random(0)
    assert plain.core.executor.head is None
    shapings = [*SHAPINGS, GUIDE, {"beam_width": 2}, {"return_prompt_log_probs": True}]
    for shaping in shapings:
        requests = [
            Request(input_ids=rng.choice(PROMPTS), max_tokens=rng.randint(15, 30), **each)
            for each in (shaping, *rng.sample(shapings, rng.randint(0, 2)))
        ]
        rows = complete(drafted, requests)
        got = [[(t.id, t.log_prob) for t in output.tokens] for row in rows for output in row]
        assert got == tokens(plain, requests)
    assert min(drafter(drafted).accepted, drafter(drafted).rejected) > 20


def test_it_draws_with_the_models_noise_and_inside_the_guide(mtp, start_engine):
    """At this temperature only the noise counts."""
    engine = start_engine(mtp.checkpoint, precision="int4")
    complete(
        engine, [Request(input_ids=PROMPTS[0], max_tokens=30, temperature=100, seed=1, **GUIDE)]
    )
    assert drafter(engine).accepted > 15
    assert drafter(engine).rejected == 0


def test_it_keeps_up_while_the_policy_says_no(mtp, start_engine, monkeypatch):
    engine = start_engine(mtp.checkpoint, overlap="on", speculative_tokens=2)
    is_worth = lambda *_: len(engine.core.executor.steps) > 20  # noqa: E731
    monkeypatch.setattr(DraftPolicy, "is_worth", is_worth)
    require_plain_drafts(engine, mtp, TAUGHT, monkeypatch)
    assert engine.core.executor.overlapped > 15


@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "bf16"},
        {"precision": "int8-weights"},
        {"device_map": OFFLOADED},
        {"tensor_parallel": 2},
    ],
    ids=str,
)
def test_it_is_accepted_however_the_model_is_served(
    settings, mtp, tmp_path, start_engine, monkeypatch
):
    if "tensor_parallel" in settings:
        monkeypatch.setattr(supervisor, "start_follower", ForkedFollower)
        change_platform(monkeypatch, "cpu", decode_buckets=(1, 2, 4, 6, 9, 12, 16, 20, 24, 32))
    if "device_map" in settings:
        settings = settings | {"offload_folder": str(tmp_path)}
    engine = start_engine(mtp.checkpoint, speculative_tokens=2, **settings)
    complete(engine, [replace(request, max_tokens=16) for request in TAUGHT])
    assert engine.core.executor.info.fallbacks == []
    assert drafter(engine).accepted > 5


@pytest.mark.parametrize("layers", [quantized.LAYERS, r"layers\.[01]\..*_proj\.weight"])
def test_a_quantized_checkpoint_may_have_either_kind_of_head(
    layers, mtp, tmp_path, start_engine, monkeypatch
):
    copy = lambda folder, _: shutil.copytree(mtp.checkpoint, folder)  # noqa: E731
    monkeypatch.setattr(quantized, "save_tiny", copy)
    quantized.save_quantized(tmp_path / "fp8", "", "fp8 by block", layers=layers)
    engine = start_engine(tmp_path / "fp8", precision="auto")
    complete(engine, [replace(request, max_tokens=16) for request in TAUGHT])
    assert engine.core.executor.info.fallbacks == []
    assert drafter(engine).accepted > 5


def test_its_weights_count_among_the_models(mtp, start_engine):
    engines = (start_engine(mtp.checkpoint, eager=True, speculative_tokens=n) for n in (2, 0))
    with_head, without = (e.core.executor.memory._published["cpu"].weights for e in engines)
    own = sum(weight.nbytes for weight in mtp.stock.layers.state_dict().values())
    assert with_head - without == pytest.approx(own, abs=256)  # it has rotary frequencies too


def test_a_failing_head_harms_no_request(mtp, start_engine, monkeypatch, caplog):
    engine = start_engine(mtp.checkpoint, eager=True)
    monkeypatch.setattr(engine.core.executor, "draft", lambda *_: 1 / 0)
    ((output,),) = complete(engine, [replace(TAUGHT[0], repetition_penalty=2, max_tokens=9)])
    expected = mtp.reference.greedy(PROMPTS[0], 9, repetition_penalty=2.0, eos_token_id=None)
    assert [token.id for token in output.tokens] == expected
    assert "a step of the draft head failed" in caplog.text


@pytest.mark.parametrize("fault", ["no weights", "lacks 1 of", "is to spare", "take back"])
def test_the_model_serves_without_a_head_that_cannot_work(
    fault, tmp_path, start_engine, caplog, monkeypatch
):
    caplog.set_level(logging.INFO, "triton_lm")
    head, settings = with_mtp(tmp_path), {"eager": True}
    if fault != "no weights":
        head.save()
    weights = load_file(tmp_path / "model.safetensors")
    if fault == "lacks 1 of":
        del weights["model.layers.2.eh_proj.weight"]
        save_file(weights, tmp_path / "model.safetensors")
    if fault == "is to spare":
        size = head.reference.model.get_memory_footprint()
        settings["max_memory"] = f"cpu={size // 1024 + 20}KiB"
    if fault == "take back":
        monkeypatch.setattr(PagedSpec, "rewindable", False)
    engine = start_engine(tmp_path, **settings)
    assert not isinstance(drafter(engine), DraftHead)
    (said,) = (line for line in caplog.messages if " head" in line and fault in line)
    assert (said in engine.core.executor.info.fallbacks) == (fault != "no weights")
    ((output,),) = complete(engine, asking(5, count=3))
    assert [token.id for token in output.tokens] == head.reference.greedy(range(100, 105), 3)


def test_an_eagle_that_cannot_work_is_refused(deep, tiny, tmp_path, start_engine):
    head = Eagle(deep)
    with pytest.raises(
        SetupError, match=r"reads the layers \[2, 1, -1\], and the checkpoint has 2"
    ):
        start_engine(tiny, draft_model=head.save(tmp_path / "deeper"), eager=True)
    with pytest.raises(SetupError, match=r"in the draft model: .* the wrong shape for .*lm_head"):
        start_engine(
            deep, draft_model=head.save(tmp_path / "shape", draft_vocab_size=9), eager=True
        )
