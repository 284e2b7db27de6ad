"""OpenTelemetry's spans. Its SDK is imported only if the environment names a collector."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from .logs import log

if TYPE_CHECKING:
    from opentelemetry import trace

CONTEXT_FIELDS = ("traceparent", "tracestate")  # of W3C's Trace Context

_tracer: "trace.Tracer | None" = None
current_span: ContextVar["Span | None"] = ContextVar("current_span", default=None)


def is_tracing() -> bool:
    return _tracer is not None


@contextmanager
def exporting_spans(service: str) -> Iterator[None]:
    """For the whole process. The end waits for the last spans to be sent."""
    global _tracer
    if not _wants_export():
        yield
        return
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create({"service.name": service}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    _tracer = provider.get_tracer("triton_lm")
    try:
        yield
    finally:
        _tracer = None
        provider.shutdown()


def _wants_export() -> bool:
    """Variables that were meant for another program must not keep a model from loading."""

    def otlp(name: str) -> str:
        general = os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")
        return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or general

    exporter = os.environ.get("OTEL_TRACES_EXPORTER") or "otlp"
    is_disabled = os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
    if is_disabled or exporter == "none" or not otlp("ENDPOINT"):
        return False
    if exporter != "otlp" or otlp("PROTOCOL") not in ("", "http/protobuf"):
        log.warning(
            "no spans are sent: OTEL_TRACES_EXPORTER must be otlp, "
            "and OTEL_EXPORTER_OTLP_PROTOCOL http/protobuf"
        )
        return False
    return True


class Span:
    """That of one request in one process."""

    def __init__(self, tracer: "trace.Tracer", name: str, parent: Mapping[str, str]) -> None:
        from opentelemetry import trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        propagator = TraceContextTextMapPropagator()
        self._tracer = tracer
        self._span = tracer.start_span(name, propagator.extract(parent), trace.SpanKind.SERVER)
        self._as_parent = trace.set_span_in_context(self._span)
        self.context: dict[str, str] = {}  # what makes it the parent of another process's spans
        propagator.inject(self.context, self._as_parent)

    def describe(self, attributes: Mapping[str, Any], name: str = "") -> None:
        self._span.set_attributes(attributes)
        if name:
            self._span.update_name(name)

    def add_children(self, starts: list[tuple[str, float]], end: float) -> None:
        """Each lasts until the next one starts. The times are on the monotonic clock."""
        offset = time.time_ns() - time.monotonic_ns()
        moments = [*(start for _, start in starts), end]
        times = [offset + int(seconds * 1e9) for seconds in moments]
        for index, (name, _) in enumerate(starts):
            child = self._tracer.start_span(name, self._as_parent, start_time=times[index])
            child.end(times[index + 1])

    def end(self, outcome: str) -> None:
        """It takes no error, whose text may quote a prompt."""
        from opentelemetry.trace import StatusCode

        self._span.set_attribute("triton_lm.outcome", outcome)
        if outcome in ("rejected", "timeout", "error"):
            self._span.set_status(StatusCode.ERROR)
        self._span.end()


def start_span(name: str, parent: Mapping[str, str]) -> Span | None:
    """None unless this process traces. It is `current_span` for this task and those it starts."""
    span = Span(_tracer, name, parent) if _tracer else None
    current_span.set(span)
    return span
