"""A gateway with --api-keys and HTTPS."""

import ssl
from types import SimpleNamespace

import httpx2
import pytest

from benchmarks.common import free_ports
from tests.support.certificates import issue
from triton_lm.cli.health import announce
from triton_lm.cli.main import main
from triton_lm.gateway.key import read_keys
from triton_lm.gateway.server import in_background
from triton_lm.gateway.tls import Https

ANN, BOB = "a" * 16, "b" * 16
ENGINE = "smollm2-135m-instruct"
TEXT = "One two three four five six seven eight nine ten. " * 4
CHAT = [{"role": "user", "content": TEXT}]


@pytest.fixture(scope="module")
def team(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("team")
    file = folder / "keys"
    file.write_text(f"ann {ANN}\nbob {BOB}\n")
    own = issue(folder, "gateway.test")
    https = Https(str(own.cert), str(own.key))
    trust = ssl.create_default_context(cafile=own.cert)
    trust.check_hostname = False
    (port,) = free_ports(1)
    url = f"https://127.0.0.1:{port}"
    with (
        in_background(server.target, "127.0.0.1", port, keys=read_keys(file), https=https),
        httpx2.Client(base_url=url, verify=trust, trust_env=False, timeout=60) as client,
    ):

        def send(key, route, method="POST", **body):
            return client.request(method, route, json=body or None, headers={"x-api-key": key})

        yield SimpleNamespace(send=send, file=file, url=url)


def test_a_salt_narrows_a_keys_cache_and_reaches_no_other(team):
    def is_cached(key, **more):
        usage = team.send(key, "/v1/completions", prompt=TEXT, max_tokens=1, **more).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    assert [is_cached(ANN), is_cached(ANN), is_cached(BOB)] == [False, True, False]
    assert [is_cached(ANN, cache_salt="x"), is_cached(ANN, cache_salt="x")] == [False, True]
    anns = read_keys(team.file).identify({"x-api-key": ANN}).cache_salt()
    assert [is_cached(BOB, cache_salt=salt) for salt in ("x", anns)] == [False, False]


def test_a_keys_cache_spans_routes_and_its_responses_are_its_own(team):
    team.send(ANN, "/v1/messages", model=ENGINE, messages=CHAT, max_tokens=1).raise_for_status()
    anns, bobs = (
        team.send(key, "/v1/responses", input=TEXT, max_output_tokens=1).json()
        for key in (ANN, BOB)
    )
    assert anns["usage"]["input_tokens_details"]["cached_tokens"] > 0
    assert bobs["usage"]["input_tokens_details"]["cached_tokens"] == 0
    route = f"/v1/responses/{anns['id']}"
    assert [team.send(key, route, "GET").status_code for key in (ANN, BOB)] == [200, 404]


def test_a_graph_must_take_the_salt(team):
    refused = team.send(ANN, "/v1/completions", model="upper", prompt="a")
    assert refused.status_code == 400
    assert "upper has no input cache_salt" in refused.text
    answer = team.send(ANN, "/v1/completions", model="rag", prompt="Birds?", max_tokens=1)
    assert answer.status_code == 200


def test_a_change_to_the_file_holds_from_the_next_request(team):
    whole = team.file.read_text()
    for text, statuses in ((f"ann {ANN}", [200, 401]), ("", [503, 503]), (whole, [200, 200])):
        team.file.write_text(text)
        assert [team.send(key, "/v1/models", "GET").status_code for key in (ANN, BOB)] == statuses


def test_health_verifies_any_certificate_but_that_of_its_own_serve(
    server, team, tmp_path, monkeypatch, capsys
):
    assert main(["health", f"--url={server.address.url}", f"--gateway={team.url}"]) == 1
    assert "CERTIFICATE_VERIFY_FAILED" in capsys.readouterr().err
    monkeypatch.setenv("TRITON_LM_URL_FILE", str(tmp_path / "url"))
    announce(server.address.url, team.url)
    assert main(["health"]) == 0
