"""Opens each request's record, and reports it when the reply has ended."""

import json
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime, timezone

from fastapi import Request as Http
from fastapi.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...tracing import Span, start_span
from .. import routing
from .metrics import Metrics
from .record import Record, current_record

ID_HEADERS = ("x-request-id", "request-id")  # those that OpenAI's and Anthropic's clients read
_PROBES = ("/health", "/metrics", routing.PATH)


class Observer:
    """Plain ASGI, since Starlette's BaseHTTPMiddleware passes each chunk through a queue."""

    def __init__(
        self,
        app: ASGIApp,
        metrics: Metrics,
        refuse: Callable[[Http, Exception], Awaitable[Response]],
    ) -> None:
        self._app = app
        self._metrics = metrics
        self._refuse = refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        http = Http(scope)
        record = Record.of(http.headers)
        current_record.set(record)  # each request has a task of its own
        if scope["path"] in _PROBES:  # they would drown the rest
            await self._answer(http, record, receive, send)
            if record.crash:
                _log(record, http.method, time.monotonic() - record.arrival)
            return
        span = start_span(http.method, record.trace)
        if span:
            record.trace = span.context
        try:
            with self._metrics.in_flight.track_inprogress():
                await self._answer(http, record, receive, send)
        finally:
            seconds = time.monotonic() - record.arrival
            self._metrics.add(record, seconds)
            if span:
                _end_span(span, record, http.method)
            _log(record, http.method, seconds)

    async def _answer(self, http: Http, record: Record, receive: Receive, send: Send) -> None:
        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                ids = [(name.encode(), record.id.encode()) for name in ID_HEADERS]
                message["headers"] = [*message.get("headers", ()), *ids]
            return send(message)

        try:
            await self._app(http.scope, receive, send_with_id)
        except Exception as error:  # uvicorn would log its text
            response = await self._refuse(http, error)
            if not record.status:
                await response(http.scope, receive, send_with_id)
        finally:
            record.user = getattr(http.state, "user", "")
            if route := http.scope.get("route"):
                record.route = route.path


def _log(record: Record, method: str, seconds: float) -> None:
    first_token = record.first_token_seconds
    line = {
        "time": datetime.now(timezone.utc).isoformat(timespec="milliseconds"),
        "request_id": record.id,
        "trace_id": record.trace_id,
        "method": method,
        "route": record.route,
        "model": record.model,
        "user": record.user,
        "status": record.status,
        "stream": record.is_stream,
        "outcome": record.outcome,
        "prompt_tokens": record.prompt_tokens,
        "cached_tokens": record.cached_tokens,
        "generated_tokens": record.generated_tokens,
        "first_token_seconds": first_token and round(first_token, 4),
        "seconds": round(seconds, 4),
    }
    if record.crash:
        line["crash"] = record.crash
    with suppress(OSError):  # a full disk must not fail requests
        sys.stderr.write(json.dumps(line) + "\n")


def _end_span(span: Span, record: Record, method: str) -> None:
    attributes = {
        "http.request.method": method,
        "http.route": record.route,
        "http.response.status_code": record.status,
        "user.name": record.user,
        "gen_ai.request.model": record.model,
        "gen_ai.usage.input_tokens": record.prompt_tokens,
        "gen_ai.usage.output_tokens": record.generated_tokens,
        "triton_lm.request_id": record.id,
    }
    span.describe(attributes, name=f"{method} {record.route}")
    span.end(record.outcome)
