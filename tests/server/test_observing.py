"""A request's id, its log line, the gateway's metrics and its span."""

import json
import re
from contextlib import contextmanager

import httpx2 as httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient

from tests.support.collector import collecting
from tests.support.server import eventually
from triton_lm.gateway.app import create_app
from triton_lm.gateway.key import Keys
from triton_lm.gateway.protocols.base import Reply

SECRET = "my secret"
ASK = {"model": "pieces", "prompt": SECRET, "max_tokens": 3, "ignore_eos": True}
ENDLESS = ASK | {"model": "smollm2-135m-instruct", "max_tokens": 4000, "stream": True}
USER = {"Authorization": "Bearer open-sesame"}
TRACE, PARENT = "ab" * 16, "cd" * 8


@contextmanager
def own_gateway(server, key="open-sesame"):
    with TestClient(create_app(server.target, Keys(key)), headers=USER) as client:
        yield client


@pytest.fixture
def logged(capsys):
    """Waits for the one line of a reply's request."""
    lines = []

    def line_of(reply):
        def found():
            lines.extend(capsys.readouterr().err.splitlines())
            return [line for line in lines if f'"{reply.headers["x-request-id"]}"' in line]

        eventually(found)
        assert not [line for line in lines if SECRET in line or "open-sesame" in line]
        (line,) = found()
        return json.loads(line)

    return line_of


@pytest.mark.parametrize("stream", [False, True])
def test_the_reply_and_one_log_line_carry_the_id(url, logged, stream):
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    headers = USER | {"X-Request-Id": "mine-1"}
    reply = httpx.post(f"{url}/v1/completions", json=ASK | options | {"n": 2}, headers=headers)
    assert reply.headers["x-request-id"] == reply.headers["request-id"] == "mine-1"
    usage = json.loads(reply.text.split("data: ")[-2] if stream else reply.text)["usage"]
    expected = {"route": "/v1/completions", "model": "pieces", "user": "default", "status": 200}
    expected |= {"outcome": "success", "prompt_tokens": usage["prompt_tokens"]}
    line = logged(reply)
    assert line == line | expected | {"generated_tokens": 6}
    assert not stream or 0 < line["first_token_seconds"] <= line["seconds"]


@pytest.mark.parametrize("sent", [b"", b"a" * 129, b'a", "user": "b', b"a\tb", b"\xe9"])
def test_a_malformed_id_or_context_is_replaced(url, sent):
    headers = {"X-Request-Id": sent, "traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": sent}
    reply = httpx.post(f"{url}/v1/completions", json=ASK, headers=USER | headers)
    assert reply.status_code == 200
    assert re.fullmatch("req_[0-9a-f]{32}", reply.headers["x-request-id"])


@pytest.mark.parametrize(
    ("path", "headers", "status", "route"),
    [
        ("/v1/completions", {}, 401, "/v1/completions"),
        ("/v1/completions", USER, 400, "/v1/completions"),
        ("/v1/messages", {}, 401, "/v1/messages"),
        (f"/v1/engines/{SECRET}/completions", USER, 400, "/v1/engines/{engine}/completions"),
        (f"/{SECRET}", USER, 404, "unknown"),
    ],
)
def test_errors_carry_the_id(url, logged, path, headers, status, route):
    reply = httpx.post(url + path, json={"model": SECRET, "n": SECRET}, headers=headers)
    holder = reply.json() if path == "/v1/messages" else reply.json()["error"]
    assert holder["request_id"] == reply.headers["x-request-id"]
    line = logged(reply)
    assert (line["status"], line["route"], line["model"]) == (status, route, "")


def test_the_log_tells_how_a_stream_ended(url, logged):
    route = f"{url}/v1/completions"
    with httpx.stream("POST", route, json=ENDLESS, headers=USER) as left:
        next(left.iter_lines())
    assert logged(left)["outcome"] == "cancelled"
    late = httpx.post(route, json=ENDLESS | {"timeout_seconds": 0.2}, headers=USER)
    assert f'"request_id": "{late.headers["x-request-id"]}"' in late.text
    assert logged(late)["outcome"] == "timeout"


@pytest.mark.parametrize("stream", [False, True])
def test_a_bug_is_an_error_with_the_id_and_without_its_text(url, logged, monkeypatch, stream):
    def crash(*_):
        raise KeyError(SECRET)

    monkeypatch.setattr(Reply, "events", crash)
    monkeypatch.setattr("triton_lm.gateway.exchange.JSONResponse", crash)
    reply = httpx.post(f"{url}/v1/completions", json=ASK | {"stream": stream}, headers=USER)
    assert reply.status_code == (200 if stream else 500)
    assert f'"request_id": "{reply.headers["x-request-id"]}"' in reply.text
    line = logged(reply)
    assert (line["outcome"], line["crash"].split()[0]) == ("error", "KeyError")


def test_metrics_count_usage_and_need_a_key_of_their_own(server, url, monkeypatch):
    assert httpx.get(f"{url}/metrics", headers=USER).status_code == 403
    with own_gateway(server, key="") as gateway:
        assert gateway.get("/metrics").status_code == 200
    monkeypatch.setenv("TRITON_LM_METRICS_KEY", "scraper")
    scraper = {"Authorization": "Bearer scraper"}
    with own_gateway(server) as gateway:
        usages = [gateway.post("/v1/completions", json=ASK).json()["usage"] for _ in range(2)]
        gateway.post("/tokenize", json={"model": "pieces", "prompt": SECRET}).raise_for_status()
        assert gateway.post("/v1/completions", json=ASK | {"model": SECRET}).status_code == 404
        assert gateway.post("/v1/completions", json=ASK, headers=scraper).status_code == 401
        assert gateway.get("/metrics").status_code == 401
        page = gateway.get("/metrics", headers=scraper).text

    def total(name, **labels):
        samples = [s for family in text_string_to_metric_families(page) for s in family.samples]
        named = [s for s in samples if s.name == f"triton_lm_gateway_{name}"]
        assert named
        return sum(s.value for s in named if labels.items() <= s.labels.items())

    assert SECRET not in page
    used = {"user": "default", "model": "pieces"}
    assert total("prompt_tokens_total", **used) == sum(one["prompt_tokens"] for one in usages)
    assert total("generated_tokens_total", **used) == 6
    outcomes = ("success", "invalid", "unauthorized")
    assert [total("requests_total", outcome=outcome) for outcome in outcomes] == [3, 1, 1]
    assert total("request_seconds_count", route="/v1/completions") == 2
    assert total("requests_in_flight") == 0


def test_the_gateways_span_joins_the_clients_trace(server, monkeypatch):
    with collecting() as (collector, spans):
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector)
        with own_gateway(server) as gateway:
            for sampled in ("01", "00"):
                headers = {"traceparent": f"00-{TRACE}-{PARENT}-{sampled}"}
                gateway.post("/v1/completions", json=ASK, headers=headers).raise_for_status()
    (span,) = spans
    assert span.name == "POST /v1/completions"
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, PARENT)
    assert SECRET not in str(span)
