"""`triton-lm upgrade`, and `build` among the stamps of earlier releases."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.loras import save_lora
from tests.support.reference import DISTILGPT2
from tests.support.releases import ENGINES, unpack
from tests.support.server import build
from tests.unit.test_build import contents
from tests.unit.test_restamp import refusal as build_refusal
from tests.unit.test_versions import change_times
from triton_lm.api.errors import SetupError
from triton_lm.api.loras import Lora
from triton_lm.api.settings import Settings
from triton_lm.cli import repository as staging
from triton_lm.cli import runtime
from triton_lm.cli import serve as serving
from triton_lm.cli.config import read_config, read_stamp
from triton_lm.cli.main import main

SETTINGS = {"precision": "fp32", "kv_cache_memory": "8MiB", "max_queue": 7, "eager": True}
COMPANIONS = {
    "14ce080": {},
    "dea3ff3": {
        "lora": (Lora("sql", "./1/loras/sql"),),
        "chat_template": "./1/chat_template.jinja",
    },
}


@pytest.fixture(scope="module")
def lora(tiny, tmp_path_factory):
    return save_lora(tiny, tmp_path_factory.mktemp("loras") / "sql")


@pytest.fixture(scope="module")
def today(tiny, tmp_path_factory):
    """A model that today's `build` stamped."""
    repository = tmp_path_factory.mktemp("today") / "repository"
    build(repository, tiny)
    return repository / "tiny"


@pytest.fixture
def old(tmp_path, tiny):
    """An engine and two of its forwarding models, as release 14ce080 stamped them."""
    models = ("first", "first-unary", "ensemble")
    return unpack("14ce080", tmp_path / "repository", tiny, models=models)


def upgrade(capsys, repository):
    assert main(["upgrade", str(repository)]) == 0
    return capsys.readouterr().out.splitlines()


def refusal(capsys, repository):
    before = contents(repository.parent)
    assert main(["upgrade", str(repository)]) == 1
    assert contents(repository.parent) == before
    (line,) = capsys.readouterr().err.splitlines()
    return line


def is_runtime(path):
    return path.name == "model.py" or "triton_lm" in path.parts


def runtime_in(folder):
    return (folder / "model.py").read_bytes(), contents(folder / "triton_lm")


def replace_in(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def append(file, text):
    file.write_text(file.read_text() + text)


@pytest.mark.parametrize("release", ENGINES)
def test_the_runtime_is_replaced_and_all_else_is_kept(tmp_path, tiny, lora, today, capsys, release):
    repository = unpack(release, tmp_path / "repository", tiny, lora)
    stamps = sorted(repository.iterdir())
    engine = repository / ENGINES[release]
    replace_in(engine / "config.pbtxt", "count: 1", "count: 2")
    append(engine / "config.pbtxt", "response_cache { enable: true }\n# no newline ends this")
    (engine / "config.pbtxt").chmod(0o640)
    for name in ("NOTES.md", "1/warmup.txt"):
        (engine / name).write_text(name)
    (repository / "other/1").mkdir(parents=True)
    (repository / "other/1/model.py").write_text("# another's model")
    (repository / "other/config.pbtxt").write_text("not even a config")
    other = change_times(repository / "other")
    weights = change_times(engine / "1/checkpoint")
    pinned = read_stamp(repository / "distilgpt2").source
    before = contents(repository)

    printed = upgrade(capsys, repository)

    assert [line for line in printed if not line.startswith("appended")] == [
        f"upgraded {stamp}/1" for stamp in stamps
    ]
    for stamp in stamps:
        assert runtime_in(stamp / "1") == runtime_in(today / "1")
    kept = {path: data for path, data in contents(repository).items() if not is_runtime(path)}
    assert kept.keys() == {path for path in before if not is_runtime(path)}
    for path, data in kept.items():
        assert data == before[path] or path.name == "config.pbtxt", path
        assert data.startswith(before[path]), path
    assert change_times(repository / "other") == other
    assert change_times(engine / "1/checkpoint") == weights  # neither copied nor moved
    assert os.listdir(tmp_path) == ["repository"]

    settings = Settings("./1/checkpoint", **SETTINGS, **COMPANIONS[release])
    assert read_stamp(engine).source == settings
    assert read_stamp(repository / "distilgpt2").source == pinned
    assert (pinned.checkpoint, len(pinned.revision)) == (DISTILGPT2, 40)
    config = read_config(engine)
    assert (config.instance_group[0].count, config.response_cache.enable) == (2, True)
    assert (engine / "config.pbtxt").stat().st_mode & 0o777 == 0o640
    for kind in ("input", "output"):
        tensors = sorted(map(str, getattr(config, kind)))
        assert tensors == sorted(map(str, getattr(read_config(today), kind)))

    untouched = change_times(tmp_path)
    assert upgrade(capsys, repository) == [f"every stamp in {repository} is up to date"]
    assert change_times(tmp_path) == untouched


def test_every_version_is_upgraded_and_keeps_its_settings(tmp_path, tiny, monkeypatch, capsys):
    """A copy of the package with one more file plays the next release."""
    repository = tmp_path / "repository"
    build(repository, tiny, "--max-queue=1")
    build(repository, tiny, "--max-queue=2", "--version=2")
    package = shutil.copytree(repository / "tiny/1/triton_lm", tmp_path / "next")
    (package / "new.py").touch()
    monkeypatch.setattr(runtime, "_PACKAGE", package)
    build(repository, tiny, "--name=current")
    current = change_times(repository / "current")
    settings = (repository / "tiny/2/settings.json").read_bytes()
    capsys.readouterr()
    versions = ["tiny/1", "tiny/2", "tiny-unary/1", "tiny-unary/2"]
    assert upgrade(capsys, repository) == [f"upgraded {repository / path}" for path in versions]
    assert all((repository / path / "triton_lm/new.py").exists() for path in versions)
    assert (repository / "tiny/2/settings.json").read_bytes() == settings
    assert [read_stamp(repository / "tiny", n).source.max_queue for n in (1, 2)] == [1, 2]
    assert change_times(repository / "current") == current


@pytest.mark.parametrize("name", ["model.py", "triton_lm/serving/backend.py", "triton_lm/mine.py"])
def test_an_edited_runtime_is_saved_and_named(old, today, capsys, name):
    with (old / "first/1" / name).open("a") as file:
        file.write("# my edit\n")
    (old / "ensemble/1/triton_lm/__pycache__").mkdir()  # which is no edit
    (old / "ensemble/1/triton_lm/__pycache__/stamp.pyc").touch()
    edited = runtime_in(old / "first/1")
    printed = upgrade(capsys, old)
    (saved,) = old.glob("*/1/edited-runtime-*")
    assert f"its runtime had edits, which no longer apply; see {saved}" in printed
    assert runtime_in(saved) == edited
    assert runtime_in(old / "first/1") == runtime_in(today / "1")


def test_an_edit_to_todays_runtime_stays_in_place(tmp_path, today, capsys):
    shutil.copytree(today, tmp_path / "tiny")
    append(tmp_path / "tiny/1/model.py", "# my edit\n")
    before = change_times(tmp_path)
    upgrade(capsys, tmp_path)
    assert change_times(tmp_path) == before


def test_a_missing_contract_is_appended(old, capsys):
    file = old / "first/config.pbtxt"
    file.write_text(re.sub(r'parameters \{ key: "contract".*\n', "", file.read_text()))
    with pytest.raises(SetupError, match="contract is missing; run triton-lm upgrade"):
        read_stamp(file.parent)
    assert f"appended what it lacked to {file}" in upgrade(capsys, old)
    assert read_stamp(file.parent).contract == "native"


def test_a_config_saved_on_windows_keeps_its_line_ends(old, capsys):
    file = old / "first/config.pbtxt"
    text = file.read_text()
    file.write_text(text, "utf-8-sig", newline="\r\n")
    assert "starts with a byte order mark" in refusal(capsys, old)
    file.write_text(text, newline="\r\n")
    upgrade(capsys, old)
    assert file.read_bytes().count(b"\r\n") == file.read_bytes().count(b"\n") > text.count("\n")


def test_a_generation_setting_that_is_now_refused_comes_with_its_remedy(old, capsys):
    settings = json.dumps({"guidance_scale": 2, "max_time": 5})
    (old / "first/1/checkpoint/generation_config.json").write_text(settings)
    problem, remedy = refusal(capsys, old).split("end config.pbtxt with the line ")
    assert "first/1' would not load once upgraded" in problem
    append(old / "first/config.pbtxt", remedy)
    upgrade(capsys, old)
    assert read_stamp(old / "first").source.drop_generation_settings == "guidance_scale,max_time"


@pytest.mark.parametrize(
    ("text", "edit", "message"),
    [
        ('"max_queue"', '"MAX_QUEUE"', "'MAX_QUEUE' must be written max_queue"),
        ('"native"', '"natve"', "unknown contract; the nearest known name is native"),
        ("./1/checkpoint", "./1/weights", "it reads ./1/weights, which is missing"),
        ("./1/checkpoint", "no/hub/id", "no/hub/id"),
        ("count: 1", "count: {", "first/config.pbtxt': "),
    ],
)
def test_a_stamp_that_would_not_load_stops_the_whole_upgrade(old, capsys, text, edit, message):
    replace_in(old / "first/config.pbtxt", text, edit)
    assert message in refusal(capsys, old)


@pytest.mark.parametrize("checkpoint", ["/on/another/machine", "some/uncached"])
def test_a_checkpoint_need_not_be_on_this_machine(old, capsys, checkpoint):
    replace_in(old / "first/config.pbtxt", "./1/checkpoint", checkpoint)
    assert f"upgraded {old}/first/1" in upgrade(capsys, old)


def test_a_failure_while_swapping_restores_every_stamp(old, monkeypatch, capsys):
    def fail_on_the_last(staged, served, exchange=staging._exchange):
        if served.match("first-unary/1/triton_lm"):
            raise OSError("disk full")
        exchange(staged, served)

    monkeypatch.setattr(staging, "_exchange", fail_on_the_last)
    assert "disk full" in refusal(capsys, old)


def test_a_folder_that_is_no_repository_is_named(old, capsys):
    assert "is not a folder" in refusal(capsys, old / "absent")
    assert "is one model; give the repository" in refusal(capsys, old / "first")
    assert "holds no model that triton-lm stamped" in refusal(capsys, old / "first/1")


def test_a_link_to_another_repositorys_stamp_is_named_and_left(old, capsys):
    elsewhere = (old / "ensemble").rename(old.with_name("ensemble"))
    (old / "ensemble").symlink_to(elsewhere)
    before = contents(elsewhere)
    assert main(["upgrade", str(old)]) == 0
    assert "ensemble' is a link; upgrade the repository" in capsys.readouterr().err
    assert contents(elsewhere) == before


def test_it_imports_no_torch_and_opens_no_connection(tmp_path, tiny, lora):
    unpack("dea3ff3", tmp_path, tiny, lora, models=("second", "distilgpt2"))
    program = f"""
import socket, sys
socket.socket.connect = socket.getaddrinfo = lambda *args, **kwargs: sys.exit("the network")
from triton_lm.cli.main import main
assert main(["upgrade", {str(tmp_path)!r}]) == 0
assert not sys.modules.keys() & {{"torch", "transformers"}}
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_build_upgrades_the_other_forwarding_models_of_its_engine(old, tiny, today, capsys):
    unpack("14ce080", old.with_name("more"), models=["distilgpt2"])
    unrelated = (old.with_name("more") / "distilgpt2").rename(old / "distilgpt2")
    before = change_times(unrelated)
    append(old / "ensemble/config.pbtxt", "# my comment\n")
    build(old, tiny, "--name=first")
    assert f"upgraded {old}/ensemble/1" in capsys.readouterr().err
    assert runtime_in(old / "ensemble/1") == runtime_in(today / "1")
    assert "# my comment" in (old / "ensemble/config.pbtxt").read_text()
    assert change_times(unrelated) == before


def test_a_version_joins_an_old_stamp_only_after_its_upgrade(old, tiny, capsys):
    arguments = (tiny, "--name=first", "--version=2")
    assert f"run triton-lm upgrade {old} first" in build_refusal(capsys, old, *arguments)
    upgrade(capsys, old)
    build(old, *arguments)
    assert read_stamp(old / "first", 1).source == Settings("./1/checkpoint", **SETTINGS)
    assert read_stamp(old / "first", 2).source == Settings(tiny)


def test_serve_refuses_an_old_bundle_that_was_copied_until_its_upgrade(old, capsys):
    shutil.copytree(old / "first/1", old / "first/2")
    with pytest.raises(SetupError, match=r"would read \./1/checkpoint; run triton-lm upgrade"):
        serving._check_repository(old, [])
    upgrade(capsys, old)
    serving._check_repository(old, [])
    assert read_stamp(old / "first", 2).source.checkpoint == "./2/checkpoint"
