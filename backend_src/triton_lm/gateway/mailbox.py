"""Holds each call's replies until its client takes them, in order and merged."""

import asyncio

from ..api.errors import RequestError
from ..api.output import Update
from ..contracts.relay import Reply

KEEP_ALIVE_SECONDS = 10  # of silence in a stream
_WAKES_PER_PERIOD = 10


class Mailbox:
    def __init__(self) -> None:
        self.has_ended = False  # its final update or its error has come
        self._next_number = 0
        self._early: dict[int, Reply] = {}  # these have passed a reply that is still on its way
        self._update: Update | None = None
        self._error: RequestError | None = None
        self._has_news = asyncio.Event()

    def put(self, reply: Reply) -> None:
        if reply.error:
            self.fail(RequestError(*reply.error))
            return
        self._early[reply.number] = reply
        while self._next_number in self._early:
            if update := self._early.pop(self._next_number).update:
                self._update = update.after(self._update) if self._update else update
                self.has_ended |= update.final
            self._next_number += 1
            self._has_news.set()

    def fail(self, error: RequestError) -> None:
        if not self.has_ended:
            self.has_ended = True
            self._error = error
            self._has_news.set()

    async def keep_waking(self, after_seconds: float) -> None:
        """From then on, `take` returns several times in each such period, even with no news."""
        await asyncio.sleep(after_seconds)
        while True:
            self._has_news.set()
            await asyncio.sleep(after_seconds / _WAKES_PER_PERIOD)

    async def take(self) -> Update | None:
        """All that has come since the last time. None after the call's acceptance, or a wake."""
        await self._has_news.wait()
        update = self._update
        self._update = None
        if self._error and not update:
            raise self._error
        if not self._error:
            self._has_news.clear()
        return update
