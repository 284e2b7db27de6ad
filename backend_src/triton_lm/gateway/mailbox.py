"""Holds each call's replies until its client takes them, in order and merged."""

import asyncio

from ..api.errors import RequestError, unavailable
from ..api.output import Update
from ..contracts.relay import Reply

KEEP_ALIVE_SECONDS = 10  # of silence in a stream
_WAKES_PER_PERIOD = 10
GAP_SECONDS = 5  # a reply that others have passed by so long is lost


class Mailbox:
    def __init__(self) -> None:
        self.has_ended = False  # its final update or its error has come
        self._next_number = 0
        self._early: dict[int, Reply] = {}  # these have passed a reply that is still on its way
        self._gap_timer: asyncio.TimerHandle | None = None
        self._number_when_asked = 0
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
        if self._early and not self._gap_timer:
            loop = asyncio.get_running_loop()
            self._gap_timer = loop.call_later(GAP_SECONDS, self._check_gap, self._next_number)

    def _check_gap(self, missing: int) -> None:
        """The stream that carried a reply may have been reset, as by a proxy."""
        self._gap_timer = None
        if self._next_number == missing:
            self.give_up(unavailable("a part of the answer was lost on its way from Triton"))

    def has_stalled(self) -> bool:
        """Whether no reply has come since this was last asked."""
        has_stalled = self._next_number == self._number_when_asked
        self._number_when_asked = self._next_number
        return has_stalled

    def fail(self, error: RequestError) -> None:
        self.give_up(error)
        self.has_ended = True

    def give_up(self, error: RequestError) -> None:
        """Fail the reader of a call that may still run, and so must be stopped."""
        if not (self.has_ended or self._error):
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
