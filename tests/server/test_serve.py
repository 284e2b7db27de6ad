"""`triton-lm serve` and `triton-lm gateway` as processes."""

import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from benchmarks.common import free_ports
from tests.support.forking import forking
from tests.support.server import Client, build, eventually, post, strict_json
from tests.support.tiny import ROOT, save_tiny
from triton_lm.cli import binaries
from triton_lm.cli.health import is_ready
from triton_lm.cli.main import main
from triton_lm.cli.process import Address

COMMAND = str(Path(sys.executable).with_name("triton-lm"))


def port_flags(address):
    return [
        f"--{name}-port={getattr(address, f'{name}_port')}" for name in ("http", "grpc", "metrics")
    ]


@contextmanager
def started(folder, *command, **environment):
    with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
        process = subprocess.Popen(
            [*map(str, command)],
            stdout=out,
            stderr=err,
            cwd=folder,
            env={**os.environ, **environment},
        )
    try:
        yield process
    finally:
        process.terminate()
        process.wait(60)


def wait_for_greeting(folder, process):
    """Returns all the processes under it."""
    eventually(lambda: "Ctrl-C" in (folder / "out").read_text() or process.poll() is not None, 180)
    assert process.poll() is None, (folder / "err").read_text()
    return psutil.Process(process.pid).children(recursive=True)


def assert_gone(processes):
    def alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE
        return False

    eventually(lambda: not any(map(alive, processes)), 5)


def test_an_installed_wheel_serves_greets_and_leaves_nothing_behind(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_LM_URL_FILE", str(tmp_path / "url"))
    pip = [sys.executable, "-m", "pip", "-q"]
    subprocess.run(
        [*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, ROOT], check=True
    )
    subprocess.run(
        [*pip, "install", "--no-deps", "--target", tmp_path / "site", *tmp_path.glob("*.whl")],
        check=True,
    )
    (tmp_path / "temp").mkdir()
    *ports, openai_port = free_ports(4)
    command = [
        tmp_path / "site/bin/triton-lm",
        "serve",
        tiny,
        *port_flags(Address("", *ports)),
        f"--openai-port={openai_port}",
    ]
    with started(
        tmp_path, *command, PYTHONPATH=str(tmp_path / "site"), TMPDIR=str(tmp_path / "temp")
    ) as process:
        family = wait_for_greeting(tmp_path, process)
        assert main(["health"]) == 0  # it finds the port in that file
        out = (tmp_path / "out").read_bytes().decode()
        (curl,) = [shlex.split(line) for line in out.split("\n") if line.startswith("  curl ")]
        assert f"def fib(n):{post(curl[1], strict_json(curl[3]))[1]['text_output']}" in out
        listening = [
            c.laddr.ip
            for p in (psutil.Process(process.pid), *family)
            for c in p.net_connections()
            if c.status == "LISTEN"
        ]
        assert len(listening) == 4
        assert all(ip.endswith("127.0.0.1") for ip in listening)
        body = {
            "prompt": "int hello(){",
            "max_tokens": 50,
            "temperature": 0.1,
            "stop": ["\n\n"],
            "logprobs": 2,
        }
        status, reply = post(f"http://127.0.0.1:{openai_port}/v1/engines/codegen/completions", body)
        assert (status, reply["model"]) == (200, "tiny")
        assert len(reply["choices"][0]["logprobs"]["tokens"]) == reply["usage"]["completion_tokens"]
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
    assert_gone(family)
    assert not list((tmp_path / "temp").glob("triton-lm-*"))


def test_sigterm_drains_and_the_gateway_follows_triton_down_and_up(tmp_path):
    *ports, port = free_ports(4)
    address, url = Address("127.0.0.1", *ports), f"http://127.0.0.1:{port}"
    build(tmp_path / "repository", save_tiny(tmp_path / "m", max_position_embeddings=4096))
    (gateway_folder := tmp_path / "gateway").mkdir()

    def status():
        with suppress(OSError):
            return post(f"{url}/v1/completions", {"prompt": "a", "max_tokens": 1})[0]
        return None

    with started(
        gateway_folder,
        COMMAND,
        "gateway",
        "--triton",
        address.target(address.grpc_port),
        "--port",
        port,
    ) as gateway:
        eventually(lambda: status() == 503)
        command = [COMMAND, "serve", "--model-repository", "repository", *port_flags(address)]
        with forking(), started(tmp_path, *command) as process:
            family, client = wait_for_greeting(tmp_path, process), Client(address)
            eventually(lambda: status() == 200)
            assert not [
                each for each in psutil.Process(gateway.pid).memory_maps() if "torch" in each.path
            ]
            with ThreadPoolExecutor() as pool:
                reply = pool.submit(
                    client.generate,
                    "m-unary",
                    text_input="a",
                    max_tokens=2000,
                    ignore_eos=True,
                    temperature=1.0,
                )
                eventually(lambda: client.metric("requests_running", "m") == 1)
                process.terminate()
            assert (reply.result()["num_output_tokens"], process.wait(60)) == (2000, 0)
        assert status() == 503
    assert_gone(family)


def test_serve_fails_when_the_engines_stub_dies(tiny, tmp_path):
    address = Address("127.0.0.1", *free_ports(3))
    command = [COMMAND, "serve", tiny, *port_flags(address), "--", "--log-verbose=0"]
    with forking(), started(tmp_path, *command) as process:
        family = wait_for_greeting(tmp_path, process)
        (stub,) = [each for each in family if "/tiny/1/model.py" in " ".join(each.cmdline())]
        stub.kill()
        assert process.wait(60) == 1
    assert "died" in (tmp_path / "err").read_text().splitlines()[-1]
    assert_gone(family)
    assert not is_ready(address.url)


def test_a_failed_load_ends_serve_with_the_cause(tiny, tmp_path):
    flags = port_flags(Address("", *free_ports(3)))
    command = [COMMAND, "serve", tiny, "--max-model-len", 999, *flags]
    with forking(), started(tmp_path, *command) as process:
        assert process.wait(180) == 1
    assert (
        (tmp_path / "err")
        .read_text()
        .splitlines()[-1]
        .endswith("the checkpoint's limit is 128; lower it")
    )


MISWIRED_ENSEMBLE = """
platform: "ensemble"
max_batch_size: 128
input { name: "text" data_type: TYPE_STRING dims: [-1] }
output { name: "answer" data_type: TYPE_STRING dims: [-1] }
ensemble_scheduling {
  step {
    model_name: "shout"
    model_version: -1
    input_map { key: "misspelt" value: "text" }
    output_map { key: "answer" value: "answer" }
  }
}
"""


def test_an_invalid_ensemble_ends_serve_with_the_cause(tmp_path, capsys):
    shutil.copytree(ROOT / "examples/ensembles/shout", tmp_path / "shout")
    (tmp_path / "miswired/1").mkdir(parents=True)
    (tmp_path / "miswired/config.pbtxt").write_text(MISWIRED_ENSEMBLE)
    flags = port_flags(Address("127.0.0.1", *free_ports(3)))
    assert main(["serve", "--model-repository", str(tmp_path), *flags]) == 1
    cause = capsys.readouterr().err.splitlines()[-1]
    assert "in ensemble miswired" in cause
    assert "misspelt" in cause


def test_a_taken_port_is_named(tiny, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["serve", tiny, *port_flags(Address("", *free_ports(2), port))]) == 1
    assert (
        f"port {port} ([Errno 98] Address already in use); change --metrics-port"
        in capsys.readouterr().err
    )


def test_an_empty_repository_says_what_to_mount(tmp_path, capsys):
    flags = port_flags(Address("127.0.0.1", *free_ports(3)))
    assert main(["serve", "--model-repository", str(tmp_path), *flags]) == 1
    assert "holds no model; give a checkpoint" in capsys.readouterr().err


def test_a_tritonserver_on_path_comes_first(tmp_path, monkeypatch):
    shutil.copy("/bin/true", tmp_path / "tritonserver")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert binaries.tritonserver(tmp_path)[0] == [str(tmp_path / "tritonserver")]


@pytest.mark.parametrize(
    ("patches", "message"),
    [
        (
            {"platform.libc_ver": lambda: ("glibc", "2.31")},
            "needs Linux with glibc 2.35, not Linux glibc 2.31",
        ),
        (
            {"sysconfig.get_config_var": lambda name: "/nowhere", "sys.base_prefix": "/nowhere"},
            "install the package libpython3",
        ),
        ({"importlib.util.find_spec": lambda name: None}, r"extra \[server\]"),
    ],
)
def test_an_unfit_machine_is_told_why(tmp_path, monkeypatch, patches, message):
    with monkeypatch.context() as patch, pytest.raises(binaries.SetupError, match=message):
        patch.setenv("PATH", "")
        for target, value in patches.items():
            patch.setattr(target, value)
        binaries.tritonserver(tmp_path)
