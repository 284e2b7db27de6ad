"""Sends the updates of all of one gateway's streams in one response.

A response costs a hundred times more than an update inside it. Each of a gateway's calls is still
a Triton request of its own, so Triton routes and drains it as any other. But while it streams, its
updates ride on whichever request of that gateway has been open the longest.
"""

import asyncio
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from weakref import WeakValueDictionary

import numpy as np

from ..api.errors import RequestError, as_request_error
from ..api.output import Update
from ..concurrency import SMALL, off_loop
from ..contracts import relay
from ..contracts.base import Arrays
from .calls import Call


def text_tensor(data: bytes) -> Arrays:
    return {"text_output": np.array([[data]], object)}


def refusal(ticket: str, error: RequestError) -> Arrays:
    return text_tensor(relay.pack_replies([relay.Reply.refusal(ticket, error)]))


class _Session:
    def __init__(self) -> None:
        self.calls: dict[Call, None] = {}  # its open streams, oldest first
        self._waiting: list[tuple[Call, relay.Reply]] = []

    def add(self, call: Call, reply: relay.Reply) -> None:
        """A step wakes all its streams at once, so they have all added theirs before the flush."""
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self.flush)
        self._waiting.append((call, reply))

    def flush(self) -> None:
        waiting = self._waiting
        self._waiting = []
        if not (waiting and self.calls):
            return
        try:
            carrier = next(iter(self.calls))
            carrier.send(text_tensor(relay.pack_replies([reply for _, reply in waiting])))
        except Exception as cause:  # no stream may go on without its update
            error = as_request_error(cause)
            for call, _ in waiting:
                call.interrupt(error)


class Stream:
    """One relayed call's way back."""

    def __init__(self, call: Call, ticket: str, session: _Session) -> None:
        self._call = call
        self._ticket = ticket
        self._session = session
        self._numbers = itertools.count()

    async def send(self, update: Update | None) -> None:
        if update and update.size() > SMALL:  # it goes alone, so that its failure harms no other
            self._call.send(await self._packed(update))
        else:
            self._session.add(self._call, relay.Reply(self._ticket, next(self._numbers), update))

    async def finish(self, update: Update) -> None:
        ending = await self._packed(update)
        self._session.flush()
        if self._call.interruption:  # by that flush
            raise self._call.interruption
        self._call.finish(ending)

    async def _packed(self, update: Update) -> Arrays:
        replies = [relay.Reply(self._ticket, next(self._numbers), update)]
        return text_tensor(await off_loop(partial(relay.pack_replies, replies), update.size()))


_sessions: WeakValueDictionary[str, _Session] = WeakValueDictionary()  # each lives by its streams


@contextmanager
def open_stream(call: Call, relayed: relay.Call) -> Iterator[Stream]:
    """A call that does not stream may be cancelled through Triton, so it carries nothing."""
    session = _Session()
    if relayed.session and relayed.requests[0].stream:
        session = _sessions.setdefault(relayed.session, session)
    session.calls[call] = None
    try:
        yield Stream(call, relayed.ticket, session)
    finally:
        del session.calls[call]
