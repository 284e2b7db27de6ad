"""Stamping into a repository that is in use: by other builds, by Triton and by its owner."""

import os
import shutil
import signal
import struct
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.server import build
from tests.unit.test_build import contents
from triton_lm.api.errors import SetupError
from triton_lm.api.stamp import Stamp
from triton_lm.cli import repository as staging
from triton_lm.cli import runtime
from triton_lm.cli.config import read_parameters
from triton_lm.cli.main import main

# A build whose slow step, --verify, lasts until its input closes.
SLOW_BUILD = """
import sys
from triton_lm.cli import main as cli
cli._verify = lambda folder: print(flush=True) or sys.stdin.read()
sys.exit(cli.main(["build", *sys.argv[1:], "--verify"]))
"""


@pytest.fixture
def repository(tmp_path, tiny):
    build(tmp_path / "repository", tiny)
    return tmp_path / "repository"


@contextmanager
def slow_build(repository, *arguments):
    command = [sys.executable, "-c", SLOW_BUILD, *arguments, "--output", repository]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield process
        process.communicate()


def refusal(capsys, repository, *arguments):
    before = contents(repository.parent)
    assert main(["build", *map(str, arguments), "--output", str(repository)]) == 1
    assert contents(repository.parent) == before
    return capsys.readouterr().err


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_build_that_is_stopped_leaves_the_repository_as_it_was(repository, tiny, how):
    before = contents(repository)
    with slow_build(repository, tiny, "--eager") as process:
        assert contents(repository) == before
        process.send_signal(how)
        assert process.wait(60) != 0
    assert contents(repository) == before
    if how == signal.SIGKILL:
        assert len(os.listdir(repository.parent)) == 2
        build(repository, tiny)
    assert os.listdir(repository.parent) == ["repository"]


def test_a_build_clears_old_leftovers_and_spares_a_running_build(repository, tiny):
    with slow_build(repository, tiny, "--name", "slow") as process:
        (repository / ".stamping-left/new").mkdir(parents=True)
        build(repository, tiny)
    assert process.returncode == 0
    assert sorted(os.listdir(repository)) == ["slow", "slow-unary", "tiny", "tiny-unary"]


def test_a_repository_that_is_a_mount_point_is_stamped_from_inside(repository, tiny, monkeypatch):
    rename = Path.rename

    def within_the_mount(source, target):
        if source.is_relative_to(repository) != Path(target).is_relative_to(repository):
            raise OSError("Invalid cross-device link")
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", within_the_mount)
    monkeypatch.setattr(staging, "_exchange_atomically", lambda *folders: False)  # as on NFS
    build(repository, tiny, "--eager")
    assert read_parameters(repository / "tiny")["eager"] == "true"
    assert os.listdir(repository.parent) == ["repository"]
    assert sorted(os.listdir(repository)) == ["tiny", "tiny-unary"]


def share_by_group(folder):
    others = {1} if os.geteuid() == 0 else set(os.getgroups()) - {os.getegid()}
    if not others:
        pytest.skip("the user has only one group")
    os.chown(folder, -1, min(others))
    folder.chmod(0o2770)


def share_by_acl(folder):
    """What `setfacl -d -m u::rwx,g::-,g:1:rx,m::rx,o::-` writes, as (tag, permissions, id)."""
    entries = [(1, 7, -1), (4, 0, -1), (8, 5, 1), (16, 5, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(folder, "system.posix_acl_default", acl)
    except OSError:
        pytest.skip("the file system has no ACLs")


def access(path):
    acls = {name: os.getxattr(path, name) for name in os.listxattr(path) if "acl" in name}
    return path.stat().st_gid, path.stat().st_mode, acls


@pytest.mark.parametrize("share", [share_by_group, share_by_acl])
@pytest.mark.parametrize("shared", ["repository", "."])
def test_a_stamp_inherits_access_from_the_repository_alone(repository, tiny, share, shared):
    share(repository.parent / shared)
    with staging.scratch_for(repository) as scratch:
        assert not scratch.is_relative_to(repository)
    build(repository, tiny)
    (repository / "plain").mkdir()
    (repository / "plain/file").touch()
    for name in ("tiny", "tiny/1", "tiny-unary"):
        assert access(repository / name) == access(repository / "plain")
    for name in ("config.pbtxt", "1/model.py", "1/triton_lm/text/chat.py"):
        assert access(repository / "tiny" / name) == access(repository / "plain/file")


def test_a_reader_never_sees_a_model_missing_or_a_stranger(repository, tiny):
    seen, done = set(), threading.Event()

    def poll():
        while not done.is_set():
            seen.add((*sorted(os.listdir(repository)), (repository / "tiny/1/model.py").exists()))

    thread = threading.Thread(target=poll)
    thread.start()
    try:
        for _ in range(3):
            build(repository, tiny)
    finally:
        done.set()
        thread.join()
    # Triton passes over plain files, such as the one that tests for a mount point.
    assert seen - {(".stamping-probe", "tiny", "tiny-unary", True)} == {
        ("tiny", "tiny-unary", True)
    }


def test_a_failure_while_swapping_restores_every_directory(repository, tiny, monkeypatch, capsys):
    exchange = staging._exchange

    def fail_on_the_last(staged, served):
        if served.name == "tiny-unary":
            raise OSError("disk full")
        exchange(staged, served)

    monkeypatch.setattr(staging, "_exchange", fail_on_the_last)
    assert "disk full" in refusal(capsys, repository, tiny, "--eager")


def test_a_second_version_is_never_deleted_or_left_to_hide_the_stamp(repository, tiny, capsys):
    shutil.copytree(repository / "tiny/1", repository / "tiny/2")
    assert "there are versions 1, 2 in" in refusal(capsys, repository, tiny)


def test_the_users_files_stay_and_their_replaced_settings_are_listed(repository, tiny, capsys):
    model = repository / "tiny"
    added = ["NOTES.md", "configs/h100.pbtxt", "1/warmup.txt"]
    for name in added:
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_text(name)
    (model / "env").symlink_to("../nowhere")
    config = (model / "config.pbtxt").read_text().replace('"1024"', '"7"')
    (model / "config.pbtxt").write_text(config + "\nresponse_cache { enable: true }\n")
    capsys.readouterr()
    build(repository, tiny)
    assert [(model / name).read_text() for name in added] == added
    assert os.readlink(model / "env") == "../nowhere"
    (note,) = capsys.readouterr().err.splitlines()
    assert note.endswith("tiny/config.pbtxt': response_cache, max_queue (was '7')")

    (repository / "tiny-unary/NOTES.md").touch()
    assert "tiny-unary' forwards to tiny" in refusal(capsys, repository, tiny, "--no-streaming")


def test_a_stamp_does_not_delete_the_bundle_that_it_points_to(repository, tiny, capsys):
    build(repository, tiny, "--bundle")
    bundle, before = repository / "tiny/1/checkpoint", contents(repository)
    assert "add --bundle" in refusal(capsys, repository, bundle, "--name", "tiny")
    build(repository, bundle, "--name", "tiny", "--bundle")
    assert contents(repository) == before


def test_only_the_top_level_tools_folder_stays_out_of_a_stamp(tiny, tmp_path, monkeypatch):
    package = shutil.copytree(runtime._PACKAGE, tmp_path / "triton_lm")
    for name in ("cli", "gateway"):
        (package / "text" / name).mkdir()
        (package / "text" / name / "parser.py").touch()
    monkeypatch.setattr(runtime, "_PACKAGE", package)
    build(tmp_path / "out", tiny)
    for name in ("cli", "gateway"):
        assert (tmp_path / "out/tiny/1/triton_lm/text" / name / "parser.py").exists()
        assert not (tmp_path / "out/tiny/1/triton_lm" / name).exists()


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n")])
def test_a_config_saved_on_windows_is_read_and_restamped(repository, tiny, encoding, newline):
    file, before = repository / "tiny/config.pbtxt", contents(repository)
    parameters = read_parameters(file.parent)
    file.write_text(file.read_text(), encoding, newline=newline)
    assert read_parameters(file.parent) == parameters
    build(repository, tiny)
    assert contents(repository) == before


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "config.pbtxt' is empty"), ("a: 1".encode("utf-16"), "config.pbtxt' is not UTF-8")],
)
def test_an_unreadable_config_is_named(repository, tiny, capsys, content, message):
    (repository / "tiny/config.pbtxt").write_bytes(content)
    assert message in refusal(capsys, repository, tiny)
    build(repository, tiny, "--name", "other")


@pytest.mark.parametrize("key", ["MAX_QUEUE", "Max_Queue", "max-queue", "max_queue "])
def test_a_misspelled_key_is_refused_and_tritons_own_keys_are_not(repository, key):
    parameters = read_parameters(repository / "tiny")
    stamp = Stamp.from_parameters(parameters)
    assert Stamp.from_parameters(parameters | {"EXECUTION_ENV_PATH": "/env"}) == stamp
    with pytest.raises(SetupError, match=f"'{key}' must be written max_queue"):
        Stamp.from_parameters(parameters | {key: "3"})
