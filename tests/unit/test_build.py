"""Stamping."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from tests.support.reference import DISTILGPT2
from tests.support.server import build
from tests.support.tiny import ROOT
from triton_lm.api.settings import Settings
from triton_lm.api.stamp import Stamp
from triton_lm.checkpoint.chat_template import read_chat_template
from triton_lm.cli.config import read_parameters
from triton_lm.cli.main import main


def contents(folder):
    return {
        path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def test_build_py_pins_the_revision_and_imports_no_torch(tmp_path, tiny):
    command = [sys.executable, "-X", "importtime", ROOT / "build.py", DISTILGPT2, tiny]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert not re.search(r"\| +(torch|transformers)$", result.stderr, re.M)
    repository = tmp_path / "model_repository"
    assert sorted(path.name for path in repository.iterdir()) == [
        "distilgpt2",
        "distilgpt2-unary",
        "tiny",
        "tiny-unary",
    ]
    assert re.fullmatch("[0-9a-f]{40}", read_parameters(repository / "distilgpt2")["revision"])
    assert not (repository / "tiny/1/triton_lm/cli").exists()


def test_build_py_says_how_to_get_its_dependencies():
    bare = subprocess.run([sys.executable, "-S", ROOT / "build.py"], capture_output=True, text=True)
    (line,) = bare.stderr.splitlines()
    assert "pip install ." in line


def test_any_path_stays_text(tmp_path, tiny):
    folder = shutil.copytree(tiny, tmp_path / "é \"x\" 'y' \\n $HOME\n} 日本 Model")
    build(tmp_path / "out", folder, "--max-queue", 3, "--no-prefix-cache")
    stamp = Stamp.from_parameters(read_parameters(tmp_path / "out/x-y-n-home-model"))
    assert stamp == Stamp(
        "native", Settings(checkpoint=str(folder), max_queue=3, prefix_cache=False)
    )


def test_a_rerun_replaces_only_its_own_directories(tmp_path, tiny, capsys):
    build(tmp_path, tiny)
    first = contents(tmp_path)
    build(tmp_path, tiny)
    assert contents(tmp_path) == first
    build(tmp_path, tiny, "--no-streaming")
    assert [path.name for path in tmp_path.iterdir()] == ["tiny"]
    (tmp_path / "tiny-unary").mkdir()
    (tmp_path / "tiny-unary/config.pbtxt").write_text('backend: "onnxruntime"')
    before = contents(tmp_path)
    assert main(["build", tiny, "--output", str(tmp_path)]) == 1
    assert "was not stamped by triton-lm" in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_one_family_does_not_replace_anothers_model(tmp_path, tiny, capsys):
    build(tmp_path, tiny, "--clients", "fastertransformer")
    assert main(["build", tiny, "--clients", "tensorrt-llm", "--output", str(tmp_path)]) == 1
    assert "tensorrt-llm needs that name" in capsys.readouterr().err


def test_an_engine_keeps_streaming_while_client_models_need_it(tmp_path, tiny, capsys):
    build(tmp_path, tiny, "--clients", "vllm")
    assert main(["build", tiny, "--no-streaming", "--output", str(tmp_path)]) == 1
    assert "vllm_model' forwards to tiny; remove it" in capsys.readouterr().err


def refusal(capsys, *arguments):
    assert main(["build", *arguments, "--output", "out/deep"]) == 1
    assert not Path("out").exists()
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("./absent", "is not a folder; give"),
        ("not/a/hub/id", "neither a folder nor a hub model"),
        ("empty", "lacks config.json or weights"),
        ("encoder", "is a BertForMaskedLM, which does not generate"),
        ("tiny --name ../up", "cannot name a model; give --name"),
        ("tiny other/TINY", "both need the model name 'tiny'"),
        ("tiny other/TINY --name x", "--name fits one checkpoint"),
        (
            "tiny --clients fauxpilot,fastertransformer",
            "fauxpilot and fastertransformer both need the model name",
        ),
        ("tiny --clients vlm", "nearest known name is vllm"),
        ("tiny --clients foo", "the known names are fastertransformer, fauxpilot"),
        ("tiny --clients vllm --no-streaming", "without --no-streaming"),
        ("tiny --precision fp8", "precision must be one of"),
        ("tiny --revision main", "has no revisions"),
        ("tiny --adapter tiny", "lacks adapter_config.json"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(
    tmp_path, tiny, monkeypatch, capsys, arguments, message
):
    monkeypatch.chdir(tmp_path)
    for name in ("tiny", "other/TINY", "encoder"):
        shutil.copytree(tiny, name)
    Path("encoder/config.json").write_text(json.dumps({"architectures": ["BertForMaskedLM"]}))
    Path("empty").mkdir()
    assert message in refusal(capsys, *arguments.split())


@pytest.mark.parametrize(
    ("kind", "message"),
    [(GatedRepoError, "is gated; accept"), (RepositoryNotFoundError, "check the name")],
)
def test_the_hubs_refusals_come_with_a_remedy(tmp_path, monkeypatch, capsys, kind, message):
    def refuse(*args, **kwargs):
        raise kind.__new__(kind)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    line = refusal(capsys, "someone/something")
    assert message in line
    assert "HF_TOKEN" in line


def test_a_cache_that_cannot_be_written_is_named(tmp_path, monkeypatch, capsys):
    def refuse(*args, **kwargs):  # the tests may run as root, whom no folder refuses
        raise PermissionError(13, "Permission denied", "/cache/hub")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    line = refusal(capsys, "someone/something")
    assert "cannot write '/cache/hub'; change its owner, or set HF_HOME" in line


TEMPLATE = "{% for each in messages %}é\n{{ each.content }}{% endfor %}"


@pytest.mark.parametrize("saved", [TEMPLATE, "\ufeff" + TEMPLATE.replace("\n", "\r\n")])
def test_a_chat_template_is_copied_into_the_stamp_and_follows_each_restamp(tmp_path, tiny, saved):
    (file := tmp_path / "my template.jinja").write_bytes(saved.encode())
    model = tmp_path / "models/tiny"
    build(model.parent, tiny, "--chat-template", file)
    file.unlink()
    copy = model / read_parameters(model)["chat_template"]
    build(model.parent, tiny, "--chat-template", copy)
    assert read_chat_template(copy) == TEMPLATE
    build(model.parent, tiny)
    assert not copy.exists()


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (None, "No such file"),
        (b"", "never uses `messages`"),
        (TEMPLATE.encode("utf-16"), "is not UTF-8"),
        (TEMPLATE.encode("cp1252"), "is not UTF-8"),
        (b"\n{% for each in messages %}", "line 2: Unexpected end of template"),
    ],
)
def test_an_unusable_chat_template_is_refused_with_its_cause(tmp_path, tiny, capsys, saved, cause):
    if saved is not None:
        (tmp_path / "t.jinja").write_bytes(saved)
    flags = [f"--chat-template={tmp_path / 't.jinja'}", f"--output={tmp_path / 'models'}"]
    assert main(["build", tiny, *flags]) == 1
    assert cause in capsys.readouterr().err
