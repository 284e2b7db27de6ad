"""Keeps the chunks of forwarded streams until their forwarding model pulls them."""

import threading
from functools import partial

from ..errors import RequestError
from ..output import Update
from .responder import Call, Responder
from .source import Emit

NOTHING_MORE = Update([], final=True)


class _Outbox:
    def __init__(self, call: Call) -> None:
        self.call = call
        self.held: Update | None = None  # never together with a puller
        self.puller: Call | None = None


class Outboxes:
    def __init__(self, responder: Responder) -> None:
        self._send = responder.send
        self._lock = threading.Lock()  # the engine's thread emits while Triton's thread pulls
        self._open: dict[str, _Outbox] = {}

    def emitter(self, ticket: str, call: Call) -> Emit:
        with self._lock:
            if ticket in self._open:
                raise RequestError("relay", "the ticket is in use")
            self._open[ticket] = _Outbox(call)
        return partial(self._emit, ticket)

    def pull(self, ticket: str, puller: Call) -> None:
        puller.counted, puller.one_chunk = False, True
        with self._lock:
            outbox = self._open.get(ticket)
            if outbox is None or outbox.puller:
                self._send(puller, NOTHING_MORE)
            else:
                self._send(puller, outbox.held)  # with nothing held, this acknowledges it
                outbox.puller, outbox.held = None if outbox.held else puller, None

    def _emit(self, ticket: str, reply: Update | RequestError) -> None:
        with self._lock:
            outbox = self._open[ticket]
            if isinstance(reply, Update) and outbox.held:
                reply = reply.after(outbox.held)
            puller, outbox.puller, outbox.held = outbox.puller, None, None
            if isinstance(reply, RequestError) or reply.final:
                del self._open[ticket]
                self._send(outbox.call, reply)
                if puller:
                    self._send(puller, NOTHING_MORE)
            elif puller:
                self._send(puller, reply)
            else:
                outbox.held = reply
