"""`build` with LoRAs and a draft model."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.heads import Eagle
from tests.support.loras import save_lora
from tests.support.reference import SMOL
from tests.support.server import build
from tests.support.tiny import save_tiny, sentencepiece_tokenizer
from triton_lm.api.errors import SetupError
from triton_lm.api.loras import Lora
from triton_lm.api.stamp import Stamp
from triton_lm.checkpoint.lora_base import require_same_base
from triton_lm.cli.config import read_parameters
from triton_lm.cli.main import main
from triton_lm.cli.notes import note
from triton_lm.cli.verify import measure
from triton_lm.loading.loras import attach


@pytest.fixture
def refusal(tiny, tmp_path, capsys):
    def run(*flags):
        capsys.readouterr()
        assert main(["build", tiny, *map(str, flags), "--output", str(tmp_path / "out")]) == 1
        assert not (tmp_path / "out").exists()
        return capsys.readouterr().err.splitlines()[-1]

    return run


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "it sets use_dora to True"),
        ({"bias": "all"}, "it sets bias to 'all'"),
        ({"lora_bias": True}, "it sets lora_bias"),
        ({"init_lora_weights": "pissa"}, "it sets init_lora_weights to 'pissa'"),
        ({"modules_to_save": ["lm_head"]}, "it sets modules_to_save"),
        ({"trainable_token_indices": [3]}, "it sets trainable_token_indices"),
        ({"alora_invocation_tokens": [3], "task_type": "CAUSAL_LM"}, "it sets alora_invocation"),
        ({"target_modules": ["lm_head"]}, "it targets lm_head"),
        ({"target_modules": ["embed_tokens"]}, "it targets model.embed_tokens"),
    ],
    ids=str,
)
def test_a_variant_is_refused_by_name(tiny, tmp_path, refusal, options, message):
    lora = save_lora(tiny, tmp_path / "v", **options)
    assert f"the LoRA 'v': {message}" in refusal("--lora", f"v={lora.source}")


@pytest.mark.parametrize(
    "base",
    [
        {"hidden_size": 32},
        {"num_hidden_layers": 3},
        {"num_hidden_layers": 1},
        {"model_type": "gpt2"},
    ],
    ids=str,
)
def test_a_lora_for_another_shape_is_refused(tmp_path, refusal, base):
    other, targets = save_tiny(tmp_path / "other", **base), ["q_proj", "c_attn"]
    lora = save_lora(other, tmp_path / "theirs", target_modules=targets)
    assert "cannot use the LoRA 'theirs'" in refusal("--lora", f"theirs={lora.source}")


def test_damaged_weights_are_refused(tiny, tmp_path, refusal):
    file = tmp_path / save_lora(tiny, tmp_path / "a").name / "adapter_model.safetensors"
    weights = load_file(file)
    save_file(weights | {"base_model.model.lm_head.weight": torch.zeros(512, 64)}, file)
    assert "it replaces the weight base_model.model.lm_head" in refusal(f"--lora=a={file.parent}")
    save_file({key: x * torch.nan for key, x in weights.items()}, file)
    assert "is not finite" in refusal(f"--lora=a={file.parent}")
    file.write_bytes(file.read_bytes()[:100])
    assert f"{str(file)!r} is cut short" in refusal(f"--lora=a={file.parent}")


def test_a_loras_broken_template_is_refused(tiny, tmp_path, refusal):
    save_lora(tiny, tmp_path / "a")
    (tmp_path / "a/chat_template.jinja").write_text("{{ messages[0].content }")
    assert "chat_template.jinja', line 1" in refusal(f"--lora=a={tmp_path}/a")


def test_a_base_of_the_same_shape_is_known_by_its_name(capsys):
    for same in (
        SMOL,
        "unsloth/smollm2-135M-Instruct-bnb-4bit",
        "/data/SmolLM2-135M-Instruct/",
        "",
    ):
        require_same_base("a", same, SMOL, note)
    require_same_base("a", "unsloth/meta-llama-3.1-8b-bnb-4bit", "meta-llama/Llama-3.1-8B", note)
    assert not capsys.readouterr().err
    with pytest.raises(SetupError, match="was trained on"):
        require_same_base("a", "x/Llama-2-7b-hf-chat", "meta-llama/Llama-2-7b-hf", note)
    with pytest.raises(SetupError, match="'a' was trained on 'HuggingFaceTB/SmolLM2-135M', not on"):
        require_same_base("a", "HuggingFaceTB/SmolLM2-135M", SMOL, note)
    for trained_on, checkpoint in (("./base", SMOL), (SMOL, "/models/base")):
        require_same_base("a", trained_on, checkpoint, note)
        assert "check that these are the same weights" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lora /a/b", "--lora must be NAME=PATH_OR_HUB_ID"),
        ("--lora a=", "the LoRA 'a' has no folder or hub id"),
        ("--lora ../a=/b", "'../a' cannot name a LoRA"),
        ("--lora a=/b --lora a=/c", "--lora a was given twice, as '/b' and '/c'"),
        ("--lora a=/absent", "'/absent' is not a folder"),
        ("--lora a=/b --adapter /c", "make it a lora too"),
        ("--draft-precision int8", "need draft_model"),
        ("--draft-model /a --speculative-tokens 0", "draft_model has nothing to do"),
    ],
)
def test_a_wrong_flag_gets_one_line(refusal, flags, message):
    assert message in refusal(*flags.split())


def test_a_draft_model_with_another_vocabulary_is_refused(tmp_path, refusal):
    other = save_tiny(tmp_path / "other", tokenizer=sentencepiece_tokenizer())
    assert "the draft model has another vocabulary" in refusal("--draft-model", other)


def test_so_is_one_that_cannot_take_tokens_back(tmp_path, refusal):
    other = save_tiny(tmp_path / "other", "mamba")
    assert "has an encoder or recurrent layers" in refusal("--draft-model", other)


def test_a_relative_folder_may_look_like_a_revision(tiny, tmp_path, monkeypatch):
    lora = save_lora(tiny, tmp_path / "run@2")
    monkeypatch.chdir(tmp_path)
    build("out", tiny, "--lora=a=run@2")
    assert read_parameters(tmp_path / "out/tiny")["lora.a"] == lora.source


def test_a_hub_id_keeps_its_revision_and_a_folder_its_name():
    assert Lora.parse("a", "org/name@v2") == ("a", "org/name", "v2")
    assert Lora.parse("a", "/x=y/z@v2 ") == ("a", "/x=y/z@v2 ", "")
    plain = {"format_version": "1", "contract": "native", "checkpoint": "/c"}
    stamp = Stamp.from_parameters(plain | {"lora.B": "org/name@v2", "lora.a": "/x"})
    assert Stamp.from_parameters(stamp.to_parameters()) == stamp
    assert [lora.name for lora in stamp.source.lora] == ["B", "a"]
    for key, message in (("LORA.A", "must start with lora."), ("lora", "written lora.NAME")):
        with pytest.raises(SetupError, match=message):
            Stamp.from_parameters(plain | {key: "/x"})


def test_a_bundle_holds_everything_and_verify_covers_each_lora(tiny, tmp_path, capsys, monkeypatch):
    sources, out = tmp_path / 'so"urces, é', tmp_path / "out"
    flags = [
        f"--lora={n}={save_lora(tiny, sources / n, r=r).source}" for n, r in (("a", 2), ("b", 9))
    ]
    draft = shutil.copytree(tiny, sources / "draft")
    build(out, tiny, *flags, "--draft-model", draft, "--bundle", "--precision=fp32")
    shutil.rmtree(sources)
    reports = measure(out / "tiny").by_lora
    assert list(reports) == ["", "a", "b"]
    assert max(report.max_error for report in reports.values()) < 1e-4
    assert len({report.perplexity for report in reports.values()}) == 3

    kept = f"--lora=b={out}/tiny/1/loras/b"
    assert main(["build", tiny, kept, "--output", str(out)]) == 1
    assert "is bundled in a version that can be replaced" in capsys.readouterr().err
    build(out, tiny, kept, "--bundle", "--precision=fp32")
    assert "lora.a (was './1/loras/a')" in capsys.readouterr().err
    assert [path.name for path in (out / "tiny/1/loras").iterdir()] == ["b"]
    assert not (out / "tiny/1/draft").exists()
    assert read_parameters(out / "tiny")["lora.b"] == "./1/loras/b"

    monkeypatch.setattr(attach, "_narrow", lambda weight, _: 2 * weight)
    base, broken = measure(out / "tiny").by_lora.values()
    assert "diverges" in broken.problem()
    assert "diverges" not in base.problem()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"hidden_size": 128},
            "is for a model whose hidden_size is 128, and the checkpoint's is 64",
        ),
        ({"vocab_size": 600}, "is for a model whose vocab_size is 600"),
        ({"eagle_aux_hidden_state_layer_ids": [0, 1, 9]}, "reads the layers [0, 1, 9]"),
        ({"draft_vocab_size": "many"}, "`$.draft_vocab_size`"),
        ({"num_hidden_layers": 2}, "a num_hidden_layers other than 1 is not supported"),
        ({"norm_before_fc": True}, "with norm_before_fc is not supported"),
        ({"speculators_model_type": "dflash"}, "a head of the kind 'dflash'"),
    ],
)
def test_an_eagle_head_that_does_not_fit_is_refused(tiny, tmp_path, refusal, changes, message):
    head = Eagle(tiny, layers=(1, 1, 1)).save(tmp_path / "head", "specforge", **changes)
    assert message in refusal("--draft-model", head)
