"""Where a model's answers come from: the engine in this process, or another model's."""

from collections.abc import Callable
from typing import Protocol

from ..errors import RequestError
from ..output import Update
from ..request import Request

Emit = Callable[[Update | RequestError], None]
Cancel = Callable[[], None]


class Source(Protocol):
    def submit(self, requests: list[Request], emit: Emit) -> Cancel:
        """Either raise RequestError, or later emit exactly one ending: an error or a final Update.

        `emit` is called on another thread. Cancelling hastens the ending and never blocks.
        """

    def check(self) -> None:
        """Raise RequestError if no request can be served any more."""

    def close(self) -> None: ...
