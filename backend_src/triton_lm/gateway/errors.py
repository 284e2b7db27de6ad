"""Failures as OpenAI's clients expect them."""

from starlette.exceptions import HTTPException

from ..api.errors import RequestError

CLIENT_GONE = 499  # nobody reads it
TOO_LONG = "context_length_exceeded"
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class Refusal(Exception):
    def __init__(self, status: int, message: str, param: str = "", code: str | None = None) -> None:
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.status = status
        self.error = {"message": message, "type": kind, "param": param or None, "code": code}
        self.error["request_id"] = None  # until the request's record has seen it

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        if isinstance(error, Refusal):
            return error
        if isinstance(error, HTTPException):
            return cls(error.status_code, error.detail)
        if not isinstance(error, RequestError):
            return cls(CLIENT_GONE, "the client went away")
        if error.code == "UNAVAILABLE":
            return cls({"rejected": 429, "timeout": 504}.get(error.outcome, 503), str(error))
        if error.code == "TOO_LONG":  # LangChain looks for the code in the message
            return cls(400, f"{error} ({TOO_LONG})", error.field, TOO_LONG)
        return cls(400 if error.code == "INVALID_ARG" else 500, str(error), error.field)
