"""Where a model's answers come from: the engine in this process, or another model's."""

from collections.abc import Callable
from typing import Protocol

from ..api.errors import RequestError
from ..api.output import Update
from ..api.request import Request

Emit = Callable[[Update | RequestError | None], None]
Cancel = Callable[[], object]


def cancelled() -> RequestError:
    return RequestError("", "the request was cancelled", "CANCELLED")


def unloading() -> RequestError:
    return RequestError("", "the model is unloading", "UNAVAILABLE")


class Source(Protocol):
    def submit(self, requests: list[Request], emit: Emit) -> Cancel:
        """Either raise RequestError, or emit exactly one ending: an error or a final Update.

        An engine first emits None, once the requests have passed all its checks. `emit` may be
        called on any thread. Cancelling hastens the ending and never blocks.
        """

    def check(self) -> None:
        """Raise RequestError if no request can be served now."""

    def is_ready(self) -> bool:
        """What `check` would find, without waiting for a request or a step."""

    def close(self) -> None: ...
