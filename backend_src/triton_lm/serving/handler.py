"""Takes Triton's requests. Each is one task, and gets exactly one final response."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from ..api.errors import RequestError, as_request_error, cancelled, unavailable
from ..concurrency import SMALL, off_loop
from ..contracts.base import Message, Tables
from ..frontend.stats import Stats
from ..logs import log
from ..tracing import current_span, start_span
from .calls import Call, read_message, watch_for_cancellations
from .sessions import refusal
from .spans import parent_of

T = TypeVar("T")

_MAX_LOGGED_ID = 160  # characters
_MAX_UNREAD_BYTES = 256 << 20  # of large requests that wait to be parsed


class Handler(ABC):
    def __init__(
        self,
        tables: Tables,
        is_ready: Callable[[], bool],
        open_calls: dict[Call, None],
        stats: Stats | None,
    ) -> None:
        self.is_ready = is_ready  # it never waits, and any thread may ask
        self._tables = tables
        self._stats = stats
        self._open_calls = open_calls
        self._unread_bytes = 0
        self._watcher = asyncio.create_task(watch_for_cancellations(self._open_calls))

    def take(self, request: Any) -> Coroutine[None, None, None]:
        """On Triton's thread. Returns the rest of the work, for the event loop."""
        call = Call(request)
        try:
            message = read_message(request, self._tables)
            call.parent_span = parent_of(request, message)
            return self._answer(call, message)
        except Exception as error:
            return self._answer(call, error)

    async def _answer(self, call: Call, message: Message | Exception) -> None:
        call.task = asyncio.current_task()
        self._open_calls[call] = None
        try:
            if call.parent_span is not None:
                start_span("call", call.parent_span)
            if isinstance(message, Exception):
                raise message
            await self._respond(call, message)
            self._report(call, "success")
        except BaseException as cause:  # a cancellation, or a panic in a library written in Rust
            error = _ending_for(call, cause)
            call.finish(error if call.ticket is None else refusal(call.ticket, error))
            self._report(call, error.outcome)
            if call.id and error.code == "INTERNAL":  # any traceback has been logged just before
                log.error("the request with the id %a has failed", call.id[:_MAX_LOGGED_ID])
        finally:
            del self._open_calls[call]

    async def close(self) -> None:
        """Triton has drained its requests by now, unless it was told to drop an instance."""
        self._watcher.cancel()
        for call in self._open_calls:
            call.interrupt(unavailable("the model is unloading"))
        while self._open_calls:
            await asyncio.sleep(0.01)

    @abstractmethod
    async def _respond(self, call: Call, message: Message) -> None:
        """Finish the call, or raise. Cancelling it stops the work."""

    async def _parse(self, work: Callable[[], T], size: int) -> T:
        if size > SMALL and self._unread_bytes and self._unread_bytes + size > _MAX_UNREAD_BYTES:
            problem = f"{_MAX_UNREAD_BYTES >> 20} MiB of requests wait to be read; retry later"
            raise RequestError("max_queue", f"the queue is full: {problem}", "UNAVAILABLE")
        self._unread_bytes += size
        try:
            return await off_loop(work, size)
        finally:
            self._unread_bytes -= size

    def _report(self, call: Call, outcome: str) -> None:
        if self._stats and call.is_counted:
            self._stats.end_request(outcome, time.monotonic() - call.arrival)
        if span := current_span.get():
            span.end(outcome)


def _ending_for(call: Call, cause: BaseException) -> RequestError:
    if isinstance(cause, asyncio.CancelledError):
        return call.interruption or cancelled()
    return as_request_error(cause)
