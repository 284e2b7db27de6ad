"""Takes a pull or a cancellation to the instance that has the call, whichever one received it."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from ..api.errors import as_request_error
from ..contracts import relay
from .outboxes import NOTHING_MORE, Outboxes
from .peers import Peers
from .responder import Call, Responder

_MAX_OWNERS = 4096


def in_background(work: Callable[[], None]) -> None:
    threading.Thread(target=work, daemon=True).start()


class Router:
    def __init__(self, peers: Peers, responder: Responder, outboxes: Outboxes) -> None:
        self._peers, self._responder, self._outboxes = peers, responder, outboxes
        self._owners: dict[str, int] = {}  # ticket -> the peer that answered its last pull
        peers.handlers.update(pull=self._pull_for_peer, cancel=self._cancel_for_peer)

    def pull(self, ticket: str, puller: Call) -> None:
        puller.counted, puller.chunk_of = False, f"ticket {ticket}"
        # If the update cannot be sent, the stream must not go on without it, in any instance.
        puller.cancel = partial(self.cancel, puller.chunk_of)
        send = partial(self._responder.send, puller)
        if self._outboxes.pull(ticket, send):
            return
        if self._peers.pids:
            send(None)  # BLS holds only 32 requests that await their first response
            in_background(lambda: send(self._pull_from_peers(ticket)))
        else:
            send(NOTHING_MORE)

    def cancel(self, name: str) -> None:
        """Cancel every call with this name. An empty name is that of no call."""
        if name:
            self._responder.cancel_named(name)
            for pid in self._peers.pids:
                in_background(partial(self._cancel_at, pid, name))

    def _pull_from_peers(self, ticket: str) -> relay.Emission:
        owner = self._owners.pop(ticket, None)
        try:
            for pid in sorted(self._peers.pids, key=lambda pid: pid != owner):
                if answer := self._peers.ask(pid, "pull", ticket.encode(), timeout=None):
                    if len(self._owners) >= _MAX_OWNERS:  # most of their streams have ended
                        self._owners.clear()
                    self._owners[ticket] = pid
                    return relay.unpack_reply(answer)
        except Exception as error:
            return as_request_error(error)
        return NOTHING_MORE

    def _pull_for_peer(self, ticket: bytes) -> bytes:
        replies: SimpleQueue[relay.Emission] = SimpleQueue()
        if not self._outboxes.pull(ticket.decode(), replies.put):
            return b""
        return relay.pack_reply(replies.get() or replies.get())

    def _cancel_at(self, pid: int, name: str) -> None:
        with suppress(TimeoutError):  # the peer reads it when it runs again
            self._peers.ask(pid, "cancel", name.encode())

    def _cancel_for_peer(self, name: bytes) -> bytes:
        self._responder.cancel_named(name.decode())
        return b""
