"""What is known of one request. Nothing in it may come from a prompt, a key or an error's text."""

import re
import secrets
import time
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ...api.errors import RequestError, describe_crash
from ...api.output import Update
from ..errors import CLIENT_GONE, Refusal

EXPECTED_ERRORS = (Refusal, RequestError, HTTPException, ClientDisconnect)

_ID = re.compile(r"[A-Za-z0-9._:/+=@-]{1,128}")
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_TRACESTATE = re.compile(r"[ -~]{1,512}")
_OUTCOMES = {
    401: "unauthorized",
    403: "unauthorized",
    429: "rejected",
    CLIENT_GONE: "cancelled",
    504: "timeout",
}


@dataclass
class Record:
    id: str
    trace: dict[str, str]  # the context that goes on to Triton
    arrival: float = field(default_factory=time.monotonic)
    route: str = "unknown"  # its pattern, since a path is the client's own text
    user: str = ""
    model: str = ""  # as it is served, for the same reason
    status: int = 0  # once it has been sent
    ending: int = 0  # the status that a stream has earned since it began with 200
    is_stream: bool = False
    crash: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    first_token_seconds: float | None = None  # of a stream

    @classmethod
    def of(cls, headers: Mapping[str, str]) -> "Record":
        """A malformed id or context is replaced, not refused: a proxy may have added it."""
        request_id = headers.get("x-request-id", "")
        if not _ID.fullmatch(request_id):
            request_id = f"req_{secrets.token_hex(16)}"
        trace = {}
        if _TRACEPARENT.fullmatch(headers.get("traceparent", "")):
            trace["traceparent"] = headers["traceparent"]
            if _TRACESTATE.fullmatch(headers.get("tracestate", "")):
                trace["tracestate"] = headers["tracestate"]
        return cls(request_id, trace)

    @property
    def outcome(self) -> str:
        status = self.ending or self.status or CLIENT_GONE
        if status < 400:
            return "success"
        return _OUTCOMES.get(status, "invalid" if status < 500 else "error")

    @property
    def trace_id(self) -> str:
        return self.trace.get("traceparent", "")[3:35]

    def count(self, update: Update) -> None:
        prompt_tokens = 0  # every update repeats them
        for row in update.grid:
            prompt_tokens += max(row[0].num_input_tokens, 0)  # a graph may not count
            self.cached_tokens += row[0].num_cached_tokens
            for output in row:
                self.generated_tokens += len(output.tokens)
        self.prompt_tokens = prompt_tokens
        if self.first_token_seconds is None and self.is_stream:
            self.first_token_seconds = time.monotonic() - self.arrival

    def fail(self, error: Exception) -> Refusal:
        """Returns what the client is told."""
        if not isinstance(error, EXPECTED_ERRORS):
            self.crash = describe_crash(error)
            name = type(error).__name__
            error = Refusal(500, f"the gateway failed with an unexpected {name}; see its log")
        refusal = Refusal.of(error)
        refusal.error["request_id"] = self.id
        self.ending = refusal.status
        return refusal


current_record: ContextVar[Record] = ContextVar("current_record")
