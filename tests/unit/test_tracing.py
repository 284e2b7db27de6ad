"""The spans of a call's phases, and what the gateway passes on to Triton."""

import contextvars
import time

import pytest
from tritonclient.grpc import service_pb2

from tests.support.collector import collecting
from triton_lm.engine.request import EngineOutput, EngineRequest
from triton_lm.frontend.phases import Phases
from triton_lm.gateway.observing.record import Record, current_record
from triton_lm.gateway.triton import _label
from triton_lm.tracing import exporting_spans, is_tracing, start_span

CONTEXT = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01", "tracestate": "a=b"}


def test_a_phase_lasts_from_the_first_row_that_reaches_it_until_the_next(monkeypatch):
    def call():
        span, phases = start_span("call", CONTEXT), Phases()
        with phases.following([EngineRequest([1], 1, id=row) for row in (1, 2)]):
            now = time.monotonic()
            marks = [(3, "prefill", 0), (2, "prefill", 1), (1, "prefill", 2), (2, "decode", 3)]
            marks += [(2, "prefill", 4), (1, "decode", 5), (1, "end", 6), (2, "end", 8)]
            phases.note(EngineOutput(phases=[(row, name, now + at) for row, name, at in marks]))
        span.end("success")

    with collecting() as (collector, spans):
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector)
        with exporting_spans("test"):
            contextvars.copy_context().run(call)
    *children, parent = spans
    assert [span.name for span in children] == ["queue", "prefill", "decode"]
    assert {span.parent_span_id for span in children} == {parent.span_id}
    seconds = [(span.end_time_unix_nano - span.start_time_unix_nano) / 1e9 for span in children]
    assert seconds[1:] == pytest.approx([2, 5])


@pytest.mark.parametrize(
    "setting",
    [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", ""),
        ("OTEL_SDK_DISABLED", "true"),
        ("OTEL_TRACES_EXPORTER", "none"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"),
    ],
)
def test_tracing_is_off(monkeypatch, setting):
    with collecting() as (collector, _):
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector)
        monkeypatch.setenv(*setting)
        with exporting_spans("test"):
            assert not is_tracing()


def test_triton_gets_the_context_and_an_id_that_no_client_can_repeat():
    def sent():
        current_record.set(Record.of({"x-request-id": "mine", **CONTEXT}))
        request = service_pb2.ModelInferRequest()
        assert dict(_label(request)) == CONTEXT
        assert not request.parameters  # which a graph's step may refuse
        return request.id

    first, second = (contextvars.copy_context().run(sent) for _ in range(2))
    assert first.startswith("mine#")
    assert first != second
