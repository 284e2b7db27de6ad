"""Failures as Anthropic's clients expect them."""

import re

from ...errors import TOO_LONG, Refusal
from ..base import Json

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_SIZES = re.compile(r"(\d+) prompt tokens .* exceed the context of (\d+) tokens")


def error_body(refusal: Refusal) -> Json:
    kind = _TYPES.get(refusal.status, "invalid_request_error")
    error: Json = {"type": kind, "message": refusal.error["message"]}
    if refusal.error["code"] == TOO_LONG:
        error["message"] = _too_long(error["message"])
    if refusal.error["param"] == "thread":  # the SDK's tool runner then sends the whole history
        error["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": error, "request_id": refusal.error["request_id"]}


def _too_long(message: str) -> str:
    """Claude Code compacts its history when it reads these words, and by these numbers."""
    if sizes := _SIZES.search(message):
        most = int(sizes[2]) - 1  # the answer needs a token
        message = f"{sizes[1]} tokens > {most} maximum"
    return f"prompt is too long: {message}"
