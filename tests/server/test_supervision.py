"""`triton-lm serve` among rivals, deaths, restamps and repositories that users have touched."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from benchmarks.common import free_ports
from tests.server.test_serve import COMMAND, assert_gone, port_flags, started, wait_for_greeting
from tests.support.forking import caching_imports, forking
from tests.support.server import Client, build, eventually, post, serving
from tests.support.tiny import ROOT, save_tiny
from triton_lm.api.errors import SetupError
from triton_lm.api.stamp import Stamp
from triton_lm.cli import build as stamping
from triton_lm.cli import repository as staging
from triton_lm.cli.main import main
from triton_lm.cli.models import Model
from triton_lm.cli.process import Address, run_server
from triton_lm.cli.stubs import StubWatch

# The kernel reaps the children of a process that ignores SIGCHLD, and exec keeps that setting.
# Under this prefix Triton 2.51 therefore leaves no zombie, like Triton 26.01 and later.
REAPING = [
    sys.executable,
    "-c",
    "import os, signal, sys; signal.signal(signal.SIGCHLD, signal.SIG_IGN); "
    "os.execv(sys.argv[1], sys.argv[1:])",
]
GATE = """
    def initialize(self, args):
        import pathlib, time
        pathlib.Path("loading").touch()
        while not pathlib.Path("go").exists():
            time.sleep(0.05)
"""


@pytest.fixture
def repository(tmp_path):
    """It holds one Python model, which loads at once since it needs no torch."""
    shutil.copytree(ROOT / "examples/ensembles/shout", tmp_path / "repository/shout")
    return tmp_path / "repository"


def append(file, text):
    file.write_text(file.read_text() + text)


def set_instances(repository, count):
    config = (ROOT / "examples/ensembles/shout/config.pbtxt").read_text()
    (repository / "shout/config.pbtxt").write_text(config.replace("kind:", f"count: {count} kind:"))


def serve_command(address, *extra):
    return [COMMAND, "serve", "--model-repository=repository", *port_flags(address), "--", *extra]


def last_error(folder):
    return (folder / "err").read_text().splitlines()[-1]


def test_nothing_outlives_a_sigkill_under_load(tmp_path):
    checkpoint = save_tiny(tmp_path / "m", max_position_embeddings=1 << 17)
    address, temp = Address("127.0.0.1", *free_ports(3)), tmp_path / "temp"
    temp.mkdir()
    command = [COMMAND, "serve", checkpoint, "--kv-cache-memory=256MiB", *port_flags(address)]
    endless = {"input_ids": [7], "max_tokens": 100_000, "ignore_eos": True, "temperature": 1.0}
    with (
        ThreadPoolExecutor() as pool,
        caching_imports(),
        started(tmp_path, *command, TMPDIR=str(temp)) as process,
    ):
        family, client = wait_for_greeting(tmp_path, process), Client(address)
        for model in ("m", "m-unary") * 2:
            pool.submit(client.post, model, endless)
        eventually(lambda: client.metric("requests_running", "m") == 4)
        mapped = {each.path for member in family for each in member.memory_maps()}
        regions = [Path(path) for path in mapped if path.startswith("/dev/shm/")]
        assert sum(map(Path.exists, regions)) >= 2
        process.kill()
        assert_gone(family)
    assert not any(map(Path.exists, regions))
    assert not list(temp.glob("triton-lm-*"))


@pytest.mark.parametrize("contested", ["http grpc metrics", "metrics"])
def test_the_loser_of_a_race_for_a_port_names_it_and_never_greets(repository, tmp_path, contested):
    append(repository / "shout/1/model.py", GATE)
    (tmp_path / "empty").mkdir()
    ports = free_ports(6)
    loser, services = Address("127.0.0.1", *ports[:3]), ("http", "grpc", "metrics")
    winner = [ports[i + 3 * (each not in contested)] for i, each in enumerate(services)]
    with started(tmp_path, *serve_command(loser)) as process:
        eventually((tmp_path / "loading").exists)  # it found its ports free, and has not bound them
        with run_server(tmp_path / "empty", Address("127.0.0.1", *winner), []):
            (tmp_path / "go").touch()
            assert process.wait(60) == 1
    service = contested.split()[0]
    assert f"port {loser.port(service)} " in last_error(tmp_path)
    assert f"change --{service}-port" in last_error(tmp_path)
    assert (tmp_path / "out").read_text() == ""


def test_serve_notices_one_dead_instance_that_leaves_no_zombie(repository, tmp_path):
    set_instances(repository, 2)
    command = [*REAPING, *serve_command(Address("127.0.0.1", *free_ports(3)))]
    with started(tmp_path, *command) as process:
        family = wait_for_greeting(tmp_path, process)
        stub, _ = [each for each in family if "/shout/1/" in " ".join(each.cmdline())]
        stub.kill()
        eventually(lambda: not psutil.pid_exists(stub.pid))
        assert process.wait(60) == 1
    assert "the process of model shout/1 died" in last_error(tmp_path)
    assert_gone(family)


def test_an_unload_or_a_reload_is_no_death(repository):
    with serving(repository, "--model-control-mode=explicit", "--load-model=*") as client:
        watch = StubWatch(client.pid, client.address.url)

        def settle(stubs):
            eventually(lambda: len(psutil.Process(client.pid).children()) == stubs)
            watch.check()
            watch.check()

        settle(1)
        client.grpc.unload_model("shout")
        settle(0)
        for count in (2, 1):
            set_instances(repository, count)
            client.grpc.load_model("shout")
            settle(count)
        (stub,) = client.stubs("shout")
        stub.kill()
        assert_gone([stub])
        with pytest.raises(SetupError, match="shout/1 died"):
            eventually(watch.check)


def test_a_triton_in_poll_mode_sees_only_whole_stamps(tmp_path):
    repository = tmp_path / "repository"

    def restamp(engine):
        stamping.stamp([Model("m", Stamp("native", engine), False)], repository)

    def in_force():
        return client.grpc.get_model_config("m").config.parameters["engine"].string_value

    restamp("first")
    with (
        serving(repository, "--model-control-mode=poll", "--repository-poll-secs=1") as client,
        staging.scratch_for(repository),  # of another build, which is slow
    ):
        for engine in ("second", "third"):
            restamp(engine)
            eventually(lambda: in_force() == engine)  # noqa: B023
            assert f"'{engine}'" in client.refusal("m", text_input="a")
        index = post(f"{client.address.url}/v2/repository/index", {})[1]
        assert [(model["name"], model["state"]) for model in index] == [("m", "READY")]
    assert "Poll failed" not in client.log.read_text()


def test_leftovers_are_cleared_and_two_versions_are_one_model(tiny, tmp_path, capsys):
    repository, address = tmp_path / "repository", Address("127.0.0.1", *free_ports(3))
    build(repository, tiny, "--no-streaming", "--eager", "--kv-cache-memory=16MiB")
    shutil.copytree(repository / "tiny/1", repository / "tiny/2")
    append(repository / "tiny/config.pbtxt", "version_policy { all {} }")
    (repository / ".stamping-left/new").mkdir(parents=True)
    with forking(), started(tmp_path, *serve_command(address)) as process:
        wait_for_greeting(tmp_path, process)
        assert main(["health", "--url", address.url]) == 0
    assert capsys.readouterr().out.endswith("healthy: tiny\n")
    assert (tmp_path / "out").read_text().count("tiny is ready") == 1
    assert os.listdir(repository) == ["tiny"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: "\ufeff" + text, "config.pbtxt' starts with a byte order mark (BOM)"),
        (lambda text: "", "config.pbtxt' is empty"),
        (lambda text: "# nothing\n", "config.pbtxt' is empty"),
        (lambda text: text.replace("\n", "\r"), "config.pbtxt' ends its lines with CR alone"),
        (lambda text: text.replace("max_queue", "MAX_QUEUE"), "must be written max_queue"),
    ],
    ids=["bom", "empty", "comment", "cr", "capitals"],
)
def test_serve_names_the_fault_in_a_config(tiny, tmp_path, capsys, edit, message):
    build(tmp_path, tiny, "--no-streaming")
    file = tmp_path / "tiny/config.pbtxt"
    file.write_text(edit(file.read_text()), "utf-8")
    flags = port_flags(Address("", *free_ports(3)))
    assert main(["serve", "--model-repository", str(tmp_path), *flags]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
