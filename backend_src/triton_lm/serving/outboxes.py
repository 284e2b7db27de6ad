"""Keeps the updates of forwarded streams until their forwarding model pulls them."""

import threading
from functools import partial

from ..api.errors import RequestError
from ..api.output import Update
from ..contracts.relay import Emission
from .source import Emit

NOTHING_MORE = Update([], final=True)


class _Outbox:
    def __init__(self, end: Emit) -> None:
        self.end = end
        self.held: Update | None = None  # never together with a puller
        self.puller: Emit | None = None


class Outboxes:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # the engine's thread emits while others pull
        self._open: dict[str, _Outbox] = {}

    def emitter(self, ticket: str, end: Emit) -> Emit:
        """Open an outbox. `end` gets the ending, with any updates that nobody pulled."""
        with self._lock:
            if ticket in self._open:
                raise RequestError("relay", "the ticket is in use")
            self._open[ticket] = _Outbox(end)
        return partial(self._emit, ticket)

    def pull(self, ticket: str, puller: Emit) -> bool:
        """Give `puller` the next Update, and first None if it must wait. False for a bad ticket."""
        with self._lock:
            outbox = self._open.get(ticket)
            if outbox is None:
                return False
            if outbox.puller:
                puller(NOTHING_MORE)
            else:
                puller(outbox.held)
                outbox.puller, outbox.held = None if outbox.held else puller, None
            return True

    def _emit(self, ticket: str, reply: Emission) -> None:
        if reply is None:
            return
        with self._lock:
            outbox = self._open[ticket]
            if isinstance(reply, Update) and outbox.held:
                reply = reply.after(outbox.held)
            puller, outbox.puller, outbox.held = outbox.puller, None, None
            if isinstance(reply, RequestError) or reply.final:
                del self._open[ticket]
                outbox.end(reply)
                if puller:
                    puller(NOTHING_MORE)
            elif puller:
                puller(reply)
            else:
                outbox.held = reply
