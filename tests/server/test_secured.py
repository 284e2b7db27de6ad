"""`triton-lm serve` with a key and mutual TLS. 127.0.0.2 stands for an outside address."""

import sys
from contextlib import ExitStack
from types import SimpleNamespace

import psutil
import pytest
from cryptography import x509

from benchmarks.common import free_ports
from tests.server.test_serve import COMMAND, port_flags, started, wait_for_greeting
from tests.support.certificates import issue
from tests.support.forking import forking
from tests.support.reference import Reference
from tests.support.server import eventually, post
from triton_lm.cli.main import main
from triton_lm.cli.process import Address
from triton_lm.gateway.server import in_background
from triton_lm.gateway.tls import Tls

OUTSIDE, LOOPBACK, NAME = "127.0.0.2", "127.0.0.1", "triton.test"
KEY = {"Authorization": "Bearer secret"}
# gRPC's fork handlers crash now and then. This one, registered in the same way, always does.
NEVER_FORKING = [
    sys.executable,
    "-c",
    "import ctypes; libc = ctypes.CDLL(None); "
    "libc['__register_atfork'](libc.abort, None, None, None); "
    "from triton_lm.cli.main import main; raise SystemExit(main())",
]


def mutual_tls(authority, own):
    return [
        "--grpc-use-ssl-mutual=true",
        f"--grpc-root-cert={authority.cert}",
        f"--grpc-server-cert={own.cert}",
        f"--grpc-server-key={own.key}",
    ]


@pytest.fixture(scope="module")
def secured(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("secured")
    authority = issue(folder, "authority")
    *ports, port = free_ports(4)
    address = Address(LOOPBACK, *ports)
    command = [*NEVER_FORKING, "serve", tiny, "--no-streaming", "--eager", "--precision=fp32"]
    command += [f"--host={OUTSIDE}", f"--openai-port={port}", *port_flags(address), "--"]
    command += [
        f"--metrics-address={OUTSIDE}",
        *mutual_tls(authority, issue(folder, NAME, authority)),
    ]
    environment = {"TRITON_LM_API_KEY": "secret", "TRITON_LM_URL_FILE": str(folder / "url")}
    with ExitStack() as stack:
        with forking():
            process = stack.enter_context(started(folder, *command, **environment))
        family = [psutil.Process(process.pid), *wait_for_greeting(folder, process)]
        yield SimpleNamespace(
            folder=folder, authority=authority, address=address, port=port, family=family
        )


def test_only_the_gateway_and_the_port_that_is_named_face_the_outside(secured):
    listening = {
        connection.laddr.port: connection.laddr.ip.removeprefix("::ffff:")
        for process in secured.family
        for connection in process.net_connections()
        if connection.status == "LISTEN"
    }
    assert listening == {
        secured.address.http_port: LOOPBACK,
        secured.address.grpc_port: LOOPBACK,
        secured.address.metrics_port: OUTSIDE,
        secured.port: OUTSIDE,
    }
    assert "http port asks for no key, so it stays on" in (secured.folder / "err").read_text()


def test_the_gateway_of_serve_answers_over_mutual_tls(secured, tiny):
    url = f"http://{OUTSIDE}:{secured.port}/v1/completions"
    body = {"prompt": "the license", "max_tokens": 6, "temperature": 0}
    reference = Reference(tiny)
    expected = reference.decode(reference.greedy("the license", 6))
    assert post(url, body, KEY)[1]["choices"][0]["text"] == expected
    assert post(url, body)[0] == 401


def test_a_gateway_verifies_triton_and_health_covers_the_gateway(secured, tmp_path, monkeypatch):
    client, stranger = issue(tmp_path, "client", secured.authority), issue(tmp_path, "stranger")
    root = secured.authority.cert.read_bytes()
    own = (client.cert.read_bytes(), client.key.read_bytes())
    monkeypatch.setenv("TRITON_LM_URL_FILE", str(secured.folder / "url"))
    assert main(["health"]) == 0
    announced = (secured.folder / "url").read_text()
    monkeypatch.setenv("TRITON_LM_URL_FILE", str(tmp_path / "url"))
    for tls, connects in (
        (Tls(root, NAME, *own), True),
        (Tls(stranger.cert.read_bytes(), NAME, *own), False),
        (Tls(root, "another.test", *own), False),
        (Tls(root, NAME), False),
        (None, False),
    ):
        (port,) = free_ports(1)
        moved = announced.replace(f"{OUTSIDE}:{secured.port}", f"{LOOPBACK}:{port}")
        (tmp_path / "url").write_text(moved)
        triton = secured.address.target(secured.address.grpc_port)
        with in_background(triton, LOOPBACK, port, tls=tls):
            assert post(f"http://{LOOPBACK}:{port}/health", None)[0] == (200 if connects else 503)
            assert main(["health"]) == (0 if connects else 1)


def test_the_gateway_command_takes_its_certificates_as_flags(secured, tmp_path):
    client, (port,) = issue(tmp_path, "client", secured.authority), free_ports(1)
    triton = secured.address.target(secured.address.grpc_port)
    command = [COMMAND, "gateway", f"--triton={triton}", f"--port={port}"]
    command += [f"--triton-root-cert={secured.authority.cert}", f"--triton-server-name={NAME}"]
    command += [f"--triton-client-cert={client.cert}", f"--triton-client-key={client.key}"]
    health = ["health", f"--url={secured.address.url}", f"--gateway=http://{LOOPBACK}:{port}"]
    assert main(health) == 1
    with started(tmp_path, *command):
        eventually(lambda: main(health) == 0)


def test_serve_fails_if_its_gateway_cannot_connect(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("triton_lm.cli.serve._CONNECT_SECONDS", 0)
    for_servers = x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.SERVER_AUTH])
    authority = issue(tmp_path, "authority")
    own = issue(tmp_path, NAME, authority, for_servers)
    (tmp_path / "empty").mkdir()
    *ports, port = free_ports(4)
    words = ["serve", f"--model-repository={tmp_path / 'empty'}", f"--openai-port={port}"]
    words += port_flags(Address(LOOPBACK, *ports))
    assert main([*words, "--", "--model-control-mode=explicit", *mutual_tls(authority, own)]) == 1
    assert "give --triton-client-cert and" in capsys.readouterr().err.splitlines()[-1]
