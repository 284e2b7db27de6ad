"""Which address each port is asked to listen on. Nothing here binds one."""

import pytest
import yaml

from tests.support.tiny import ROOT
from triton_lm.api.errors import SetupError
from triton_lm.cli.arguments import make_parser
from triton_lm.cli.exposure import place_triton
from triton_lm.cli.process import Address
from triton_lm.gateway.key import KEY_VARIABLE, api_key, read_keys

EVERY, LOOPBACK = "0.0.0.0", "127.0.0.1"
PORTS = (8000, 8001, 8002, 8080)


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "secret")


def hosts(host, *extra, has_gateway=True):
    """Those of HTTP, gRPC, metrics and the gateway."""
    address = place_triton(Address(host), [*extra], has_gateway, read_keys())
    return [address.host_of(port) for port in PORTS]


@pytest.mark.parametrize("host", [EVERY, "::", "192.0.2.1"])
def test_with_a_key_only_the_gateway_follows_the_host(host, capsys):
    assert hosts(host) == [LOOPBACK, LOOPBACK, LOOPBACK, host]
    assert capsys.readouterr().err.count(f"so it stays on {LOOPBACK}") == 3


def test_without_a_key_every_port_follows_the_host(monkeypatch, capsys):
    monkeypatch.delenv(KEY_VARIABLE)
    assert hosts(EVERY) == [EVERY] * 4
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(("index", "service"), [(0, "http"), (1, "grpc"), (2, "metrics")])
def test_a_port_opens_by_its_name_and_opens_no_other(index, service, capsys):
    expected = [LOOPBACK, LOOPBACK, LOOPBACK, EVERY]
    expected[index] = EVERY
    assert hosts(EVERY, f"--{service}-address", EVERY) == expected
    assert f"{service} port asks for no key, and is open on {EVERY}" in capsys.readouterr().err


def test_serve_and_the_gateway_find_a_port_where_it_was_put():
    extra = ["--http-address=192.0.2.1", "--grpc-address=[::]"]
    address = place_triton(Address(EVERY), extra, has_gateway=True, keys=read_keys())
    assert (address.url, address.target(8001)) == ("http://192.0.2.1:8000", "[::1]:8001")


def test_a_key_with_no_gateway_opens_nothing_and_says_that_it_guards_nothing(capsys):
    assert hosts(EVERY, has_gateway=False)[:3] == [LOOPBACK] * 3
    assert "guards nothing here" in capsys.readouterr().err


@pytest.mark.parametrize("value", ["", " \n"])
def test_an_empty_key_is_refused(monkeypatch, value):
    monkeypatch.setenv(KEY_VARIABLE, value)
    with pytest.raises(SetupError, match="TRITON_LM_API_KEY is set but empty"):
        hosts(EVERY)


def test_a_key_from_a_file_loses_its_line_break(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "secret\r\n")
    assert api_key() == "secret"


def test_the_examples_reach_what_they_need_with_a_key():
    compose = yaml.safe_load((ROOT / "deploy/compose/compose.yaml").read_text("utf-8"))
    deployment = next(yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text("utf-8")))
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    for words in (compose["services"]["triton-lm"]["command"], container["args"]):
        cut = words.index("--")
        assert make_parser().parse_args(["serve", *words[:cut]]).checkpoints
        assert hosts(EVERY, *words[cut + 1 :]) == [LOOPBACK, LOOPBACK, EVERY, EVERY]
    for probe in ("startupProbe", "readinessProbe"):  # the kubelet calls from outside the pod
        assert container[probe]["httpGet"] == {"path": "/health", "port": "openai"}
