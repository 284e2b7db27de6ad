"""Notices that a model's stub has died, since Triton never ends the calls that it held."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import Context
from typing import TypeVar

from ..api.errors import RequestError

PROBE_SECONDS = 5
# Triton's words, and those of an instance that has outlived another. No other failure counts:
# Triton also refuses a health check while it drains, and the calls then end by themselves.
_SIGNS_OF_DEATH = ("Stub process", "an instance's process has died")

T = TypeVar("T")
OnDeath = Callable[[RequestError], None]


class StubWatch:
    """Asks for the health of each model that has open calls, once for all of them."""

    def __init__(self, check_health: Callable[[str], Awaitable[object]]) -> None:
        self._check_health = check_health
        self._calls: dict[str, set[OnDeath]] = {}  # by model
        self._probes: dict[str, asyncio.Task[None]] = {}

    @contextmanager
    def watching(self, model: str, on_death: OnDeath) -> Iterator[None]:
        """`on_death` is called again and again, since the call may be in an instance that lives."""
        calls = self._calls.setdefault(model, set())
        calls.add(on_death)
        if model not in self._probes:
            # In an empty context, or every probe would carry this call's id and trace.
            self._probes[model] = Context().run(asyncio.create_task, self._probe(model))
        try:
            yield
        finally:
            calls.remove(on_death)

    async def unless_dead(self, model: str, call: Awaitable[T]) -> T:
        """For a call with only one response. A death cancels it, and raises RequestError."""
        work = asyncio.ensure_future(call)
        deaths: list[RequestError] = []

        def on_death(error: RequestError) -> None:
            deaths.append(error)
            work.cancel()

        try:
            with self.watching(model, on_death):
                return await work
        except asyncio.CancelledError:
            if deaths:
                raise deaths[0] from None
            raise

    async def _probe(self, model: str) -> None:
        calls = self._calls[model]
        suspects: set[OnDeath] = set()  # Triton also takes a stub that stalls a second for dead
        try:
            while calls:
                await asyncio.sleep(PROBE_SECONDS)
                death = await self._death(model) if calls else None
                if death:
                    for on_death in suspects & calls:
                        on_death(death.renamed({}))
                suspects = set(calls) if death else set()
        finally:
            del self._probes[model]

    async def _death(self, model: str) -> RequestError | None:
        try:
            await self._check_health(model)
        except RequestError as error:
            if any(sign in error.problem for sign in _SIGNS_OF_DEATH):
                return error
        return None
