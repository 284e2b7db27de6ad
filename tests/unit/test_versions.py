"""What `build --version` writes and leaves alone, and what each version reads."""

import json
import os
import re
import shutil

import pytest

from tests.support.server import build
from tests.unit.test_build import contents
from tests.unit.test_restamp import refusal
from triton_lm.api.errors import SetupError
from triton_lm.api.loras import Lora
from triton_lm.api.settings import Settings
from triton_lm.api.stamp import Stamp
from triton_lm.api.versions import stamp_of, versions_of
from triton_lm.cli import join as joining
from triton_lm.cli import repository as staging
from triton_lm.cli import serve as serving
from triton_lm.cli import verify as verifying
from triton_lm.cli.config import read_config, read_stamp, served_stamps
from triton_lm.cli.main import main


@pytest.fixture
def other(tiny, tmp_path):
    return str(shutil.copytree(tiny, tmp_path / "other/tiny"))


@pytest.fixture
def model(tmp_path, tiny, other):
    """An engine's directory with two versions."""
    repository = tmp_path / "out/repository"
    build(repository, tiny, "--max-queue=1")
    build(repository, other, "--max-queue=2", "--version=2")
    return repository / "tiny"


def edit(model_dir, name, value):
    file = model_dir / "config.pbtxt"
    line = f'parameters {{ key: "{name}" value {{ string_value: "{value}" }} }}\n'
    file.write_text(re.sub(rf'parameters {{ key: "{name}".*\n', "", file.read_text()) + line)


def both(model_dir, setting):
    return [getattr(read_stamp(model_dir, version).source, setting) for version in (1, 2)]


def change_times(folder):
    """Triton reloads a version if one of these moves."""
    return {path: path.stat().st_ctime_ns for path in (folder, *folder.rglob("*"))}


def test_a_version_goes_to_every_forwarding_model_and_touches_no_other(tmp_path, tiny, other):
    repository = tmp_path / "repository"
    build(repository, tiny, "--clients=vllm,fauxpilot", "--bundle")
    build(repository, tiny, "--name=unrelated", "--no-streaming")
    firsts = sorted(repository.glob("*/1"))
    before = [change_times(folder) for folder in firsts]
    build(repository, other, "--version=2", "--bundle", "--eager")
    assert [change_times(folder) for folder in firsts] == before
    for folder in repository.iterdir():
        is_related = folder.name != "unrelated"
        assert versions_of(folder) == ([1, 2] if is_related else [1])
        assert read_config(folder).version_policy.HasField("all") == is_related
    assert both(repository / "tiny", "checkpoint") == ["./1/checkpoint", "./2/checkpoint"]
    assert both(repository / "tiny", "eager") == [False, True]


def test_replacing_a_version_keeps_the_others_and_the_users_files(model, tiny, other, capsys):
    for name in ("NOTES.md", "1/warmup.txt", "2/warmup.txt"):
        (model / name).write_text(name)
    config, second = (model / "config.pbtxt").read_bytes(), change_times(model / "2")
    build(model.parent, tiny, "--version=1", "--max-queue=3")
    assert "version 1 of tiny changes these: max_queue (was '1')" in capsys.readouterr().err
    assert both(model, "max_queue") == [3, 2]
    assert ((model / "config.pbtxt").read_bytes(), change_times(model / "2")) == (config, second)
    for name in ("NOTES.md", "1/warmup.txt", "2/warmup.txt"):
        assert (model / name).read_text() == name


def test_a_plain_build_replaces_the_only_version_and_never_picks_one(model, tiny, capsys):
    assert "give --version 3 to add one" in refusal(capsys, model.parent, tiny)
    for folder in model.parent.glob("*/1"):
        shutil.rmtree(folder)
    build(model.parent, tiny, "--bundle")
    assert "max_queue (was '2')" in capsys.readouterr().err
    assert sorted(os.listdir(model)) == ["2", "config.pbtxt"]
    assert not (model / "2/settings.json").exists()
    assert read_stamp(model).source == Settings(checkpoint="./2/checkpoint")


def test_remove_takes_a_version_out_of_the_forwarding_models_too(model, tiny, capsys):
    build(model.parent, tiny, "--version=3", "--clients=vllm")
    assert main(["remove", str(model), "--version=3"]) == 0
    assert main(["remove", str(model), "--version=1"]) == 0
    left = {folder.name: versions_of(folder) for folder in model.parent.iterdir()}
    assert left == {"tiny": [2], "tiny-unary": [2], "vllm_model": [3]}
    before = contents(model.parent.parent)
    for folder, version, message in (
        (model, 2, "version 2 is the only one"),
        (model, 1, "has no version 1; it has 2"),
        (model.parent, 1, "is no model that triton-lm stamped"),
    ):
        assert main(["remove", str(folder), f"--version={version}"]) == 1
        assert message in capsys.readouterr().err
    assert contents(model.parent.parent) == before
    assert os.listdir(model.parent.parent) == ["repository"]


def test_two_versions_cannot_listen_for_ranks_on_one_port(model, tiny, capsys):
    edit(model, "rank_address", "host:1")
    ranks = ["--tensor-parallel=2", "--local-ranks=1", "--rank-address=host:1"]
    assert "listens on host:1" in refusal(capsys, model.parent, tiny, "--version=3", *ranks)


def test_a_version_that_cannot_stand_beside_the_others_is_refused(model, tiny, capsys):
    def problem(*arguments):
        return refusal(capsys, model.parent, *arguments, "--version=3")

    assert "must stream, or none; drop --no-streaming" in problem(tiny, "--no-streaming")
    assert "forward to tiny; remove it" in problem(tiny, "--name=tiny-unary")
    build(model.parent, tiny, "--version=2", "--bundle")
    assert "add --bundle" in problem(model / "2/checkpoint", "--name=tiny")
    (model / "3").mkdir()
    assert "tiny/3' was not stamped by triton-lm" in problem(tiny)


@pytest.mark.parametrize("value", ["0", "-1", "1.5", "v2", str(2**63)])
def test_a_version_is_a_number_that_triton_can_read(tiny, capsys, value):
    with pytest.raises(SystemExit):
        main(["build", tiny, f"--version={value}"])
    assert "--version: must be from 1 to" in capsys.readouterr().err


def test_a_failure_while_adding_a_version_changes_nothing(tmp_path, tiny, monkeypatch, capsys):
    def fail_on_the_last(staged, served, exchange=staging._exchange):
        if served.match("tiny-unary/2"):
            raise OSError("disk full")
        exchange(staged, served)

    build(tmp_path / "repository", tiny)
    monkeypatch.setattr(staging, "_exchange", fail_on_the_last)
    assert "disk full" in refusal(capsys, tmp_path / "repository", tiny, "--version=2")


def test_the_users_version_policy_stays(model, tiny, capsys):
    assert [stamp.source.max_queue for stamp in served_stamps(model)] == [1, 2]
    file = model / "config.pbtxt"
    file.write_text(file.read_text().replace("all {}", "specific { versions: [2] }"))
    build(model.parent, tiny, "--version=3")
    assert "leaves out version 3" in capsys.readouterr().err
    assert [stamp.source.max_queue for stamp in served_stamps(model)] == [2]


def test_an_edit_to_the_config_counts_for_every_version(model):
    edit(model, "max_queue", 7)
    edit(model, "lora.sql", "/sql")
    edit(model, "EXECUTION_ENV_PATH", "/env")
    assert both(model, "max_queue") == [7, 7]
    assert both(model, "lora") == [(Lora("sql", "/sql"),)] * 2
    edit(model, "max_qeue", 7)
    with pytest.raises(SetupError, match="unknown parameter 'max_qeue'"):
        read_stamp(model, 2)


@pytest.mark.parametrize("name", ["checkpoint", "revision"])
def test_an_edit_never_takes_a_versions_own_weights(model, other, name):
    edit(model, name, "/moved")
    assert getattr(read_stamp(model, 1).source, name) == "/moved"
    with pytest.raises(SetupError, match=f"{name} was edited in config.pbtxt, and version 2 has"):
        read_stamp(model, 2)
    build(model.parent, other, "--version=2")
    assert read_stamp(model, 2).source.checkpoint == other


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_versions_own_file_can_be_edited(model, encoding):
    file = model / "2/settings.json"
    content = json.loads(file.read_text())
    content["parameters"] |= {"max_queue": 9, "eager": True}
    file.write_text(json.dumps(content, indent=4), encoding, newline="\r\n")
    assert (both(model, "max_queue"), both(model, "eager")) == ([1, 9], [False, True])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"max_queue": "2"', '"max_queue": "2", "max_queue": "3"', "'max_queue' is given twice"),
        ('"max_queue": "2"', '"max_queue": null', "'max_queue' must be text"),
        ('"max_queue": "2"', '"max_qeue": "2"', "unknown parameter 'max_qeue'"),
        ('"parameters"', '"eager": true, "parameters"', "must have just the keys"),
        ('"parameters"', "parameters", "line 2"),
    ],
)
def test_a_mistake_in_it_is_named(model, old, new, message):
    file = model / "2/settings.json"
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(SetupError, match=f"2/settings.json.*{message}"):
        read_stamp(model, 2)


@pytest.mark.parametrize(
    "companion", [{"adapter": "./1/adapter"}, {"lora": (Lora("a", "./1/loras/a"),)}]
)
def test_a_copied_version_reads_every_file_from_its_own_folder(tmp_path, companion):
    settings = Settings(
        checkpoint="./1/checkpoint",
        draft_model="./1/draft",
        chat_template="./1/chat_template.jinja",
        **companion,
    )
    config = Stamp("native", settings).to_parameters()
    copied = stamp_of(tmp_path / "2", config).to_parameters()
    assert copied == {name: value.replace("./1/", "./2/") for name, value in config.items()}


def test_join_runs_the_settings_and_the_runtime_of_one_version(model, monkeypatch, capsys):
    def start_follower(settings, model_dir, member, runtime):
        raise SetupError(f"max_queue {settings.max_queue} in {runtime.name}")

    monkeypatch.setattr(joining, "start_follower", start_follower)
    for name, value in (("tensor_parallel", 2), ("local_ranks", 1), ("rank_address", "host:1")):
        edit(model, name, value)
    for flags, expected in (
        ([], "max_queue 2 in 2"),
        (["--version=1"], "max_queue 1 in 1"),
        (["--version=3"], "has no version 3; it has 1, 2"),
    ):
        assert main(["join", str(model), "--ranks=1", *flags]) == 1
        assert expected in capsys.readouterr().err


def test_serve_downloads_and_verify_loads_each_versions_own(
    model, tiny, other, monkeypatch, capsys
):
    def run_engine(settings, *_):
        raise SetupError(settings.checkpoint)

    downloaded = []
    monkeypatch.setattr(serving, "download_weights", downloaded.append)
    serving._download(model.parent)
    assert [settings.checkpoint for settings in downloaded] == [tiny, other]
    monkeypatch.setattr(verifying, "_run_engine", run_engine)
    for flags, checkpoint in (([], other), (["--version=1"], tiny)):
        assert main(["verify", f"{model}-unary", *flags]) == 1
        assert capsys.readouterr().err.endswith(f" {checkpoint}\n")
