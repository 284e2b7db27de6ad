"""Keeps an engine's event loop on a thread of its own.

So any thread can call it, also one that runs a loop, as a notebook's does, and Ctrl-C never lands
in the middle of its work. The engine's process lives for as long as this thread.
"""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import Any, TypeVar

from ..api.errors import unavailable
from ..engine.messages import Load
from ..frontend.async_engine import AsyncEngine, open_async_engine

T = TypeVar("T")

_CLOSED = "this LLM is closed"


class BackgroundEngine:
    def __init__(self, load: Load) -> None:
        self._pid = os.getpid()
        self._lock = threading.RLock()  # no call is queued behind the stop
        self._is_stopped = False
        self._loaded: Future[AsyncEngine] = Future()
        self._loop = asyncio.new_event_loop()
        self._holding = self._loop.create_task(self._hold(load))
        self._thread = threading.Thread(target=self._run, name="triton-lm", daemon=True)
        self._thread.start()
        try:
            self._engine = self._loaded.result()
        except BaseException:
            self.close()
            raise

    def call(self, work: Callable[[AsyncEngine], Coroutine[Any, Any, T]]) -> T:
        if os.getpid() != self._pid:
            raise unavailable("an LLM cannot be used after a fork; make one in this process")
        with self._lock:
            if self._is_stopped:
                raise unavailable(_CLOSED)
            future = asyncio.run_coroutine_threadsafe(work(self._engine), self._loop)
        try:
            return future.result()
        except CancelledError:
            raise unavailable(_CLOSED) from None
        finally:
            future.cancel()  # after Ctrl-C, this stops its requests

    def stop(self) -> None:
        """It does not wait, so the garbage collector may call it on any thread."""
        with self._lock, suppress(RuntimeError):  # the loop of a failed load may be closed
            if not self._is_stopped and os.getpid() == self._pid:
                self._is_stopped = True
                self._loop.call_soon_threadsafe(self._holding.cancel)

    def close(self) -> None:
        self.stop()
        self._thread.join()

    def _run(self) -> None:
        self._loop.run_until_complete(asyncio.wait([self._holding]))
        while calls := asyncio.all_tasks(self._loop):
            for call in calls:
                call.cancel()
            self._loop.run_until_complete(asyncio.wait(calls))
        self._loop.close()

    async def _hold(self, load: Load) -> None:
        try:
            async with open_async_engine(load) as engine:
                self._loaded.set_result(engine)
                await asyncio.Event().wait()  # until it is cancelled
        except Exception as error:
            if self._loaded.done():
                raise
            self._loaded.set_exception(error)
