"""The two kinds of failure that users see."""

import difflib
import reprlib
import traceback
from collections.abc import Iterable, Mapping
from typing import Literal

from ..logs import log

# Triton's names, and one kind of INVALID_ARG for which OpenAI's clients have a code of their own.
Code = Literal["INVALID_ARG", "UNAVAILABLE", "CANCELLED", "INTERNAL", "TOO_LONG"]
OUTCOMES = ("success", "invalid", "rejected", "cancelled", "timeout", "error")


class SetupError(Exception):
    """A model cannot be stamped, loaded or served. The message is one line with the remedy."""


class RequestError(Exception):
    """One request failed, and no other."""

    def __init__(self, field: str, problem: str, code: Code = "INVALID_ARG") -> None:
        super().__init__(f"{field}: {problem}" if field else problem)
        self.field = field
        self.problem = problem
        self.code = code

    def __reduce__(self) -> tuple[type["RequestError"], tuple[str, str, Code]]:
        """For pickle, by which it goes from one of our processes to another."""
        return RequestError, (self.field, self.problem, self.code)

    @property
    def outcome(self) -> str:
        """Which of OUTCOMES this is. Triton has one code for a full queue and a late answer."""
        by_code = {"INVALID_ARG": "invalid", "TOO_LONG": "invalid", "CANCELLED": "cancelled"}
        by_field = {"max_queue": "rejected", "timeout_seconds": "timeout"}
        return by_code.get(self.code) or by_field.get(self.field, "error")

    def renamed(self, names: Mapping[str, str]) -> "RequestError":
        """The same error, with the field as the client spells it."""
        return RequestError(names.get(self.field, self.field), self.problem, self.code)


def cancelled() -> RequestError:
    return RequestError("", "the request was cancelled", "CANCELLED")


def unavailable(problem: str) -> RequestError:
    return RequestError("", problem, "UNAVAILABLE")


def brief(value: object) -> str:
    """A value as it appears in an error: quoted, escaped and short."""
    if isinstance(value, bytes) and len(value) > 128:  # reprlib would escape all of it first
        value = value[:64] + value[-64:]
    return reprlib.repr(value)


def suggest(name: str, known: Iterable[str]) -> str:
    names = sorted(known)
    if nearest := difflib.get_close_matches(name[:64], names, n=1, cutoff=0.65):
        return f"the nearest known name is {nearest[0]}"
    return (
        f"the known names are {', '.join(names)}" if len(names) < 10 else "the docs list them all"
    )


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def as_request_error(error: BaseException) -> RequestError:
    """What a client is told of an exception in its request. One that we did not raise is logged."""
    if isinstance(error, RequestError):
        return error.renamed({})  # a copy, whose traceback does not keep the request alive
    log.error("a request failed: %s", describe_crash(error))
    problem = f"the request failed with an unexpected {type(error).__name__}; see the server's log"
    return RequestError("", problem, "INTERNAL")


def describe_crash(error: BaseException) -> str:
    """For logs. Most exceptions quote the value at fault, which may be a user's text."""
    detail = f": {first_line(error)}" if isinstance(error, RuntimeError | OSError) else ""
    return f"{type(error).__name__}{detail}\n{''.join(traceback.format_tb(error.__traceback__))}"
