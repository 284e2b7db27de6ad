"""Lets calls into an engine's queue, and ends them at their deadline or if the engine fails."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

from ..api.errors import RequestError
from ..api.settings import Settings
from ..engine.messages import Report
from .engine_client import EngineClient
from .phases import Phases
from .stats import Stats

T = TypeVar("T")


class Admission:
    """The base of the engines that a server uses, whatever their task."""

    def __init__(self, client: EngineClient, settings: Settings, stats: Stats) -> None:
        self.stats = stats
        self._client = client
        self._settings = settings
        self._phases = Phases()
        self._interruptions: set[asyncio.Future[RequestError]] = set()  # one for each call
        self._num_sequences = 0  # running or waiting, of all calls
        client.listen(self._on_report, self._on_failure)

    @property
    def failure(self) -> RequestError | None:
        """Why no request can be served now."""
        return self._client.failure

    def is_ready(self) -> bool:
        return not self.failure

    async def _admit(
        self, run: Callable[[], Coroutine[Any, Any, T]], size: int, timeouts: Iterable[float | None]
    ) -> T:
        """Run a call that takes `size` places in the queue. `timeouts` are those of its rows."""
        if self.failure:
            raise self.failure.renamed({})
        limit = self._settings.max_sequences + self._settings.max_queue
        if self._num_sequences and self._num_sequences + size > limit:
            problem = f"the queue is full, with {self._num_sequences} of {limit} sequences"
            raise RequestError("max_queue", f"{problem}; retry later", "UNAVAILABLE")
        timeout = min(seconds or self._settings.request_timeout for seconds in timeouts)
        work = asyncio.create_task(run())
        interruption: asyncio.Future[RequestError] = asyncio.Future()
        self._interruptions.add(interruption)
        self._num_sequences += size
        endings: list[asyncio.Future[Any]] = [work, interruption]
        try:
            await asyncio.wait(endings, timeout=timeout, return_when="FIRST_COMPLETED")
        finally:
            self._num_sequences -= size
            self._interruptions.discard(interruption)
            work.cancel()
        if work.done():
            return work.result()
        if interruption.done():
            raise interruption.result()
        problem = f"the deadline of {timeout:g} seconds passed"
        raise RequestError("timeout_seconds", problem, "UNAVAILABLE")

    def _on_report(self, report: Report) -> None:
        self.stats.values.update(report.stats)
        self._phases.note(report.output)
        self.stats.loras = report.loras

    def _on_failure(self, failure: RequestError) -> None:
        self.stats.values.update(requests_running=0, requests_waiting=0, kv_cache_usage=0)
        while self._interruptions:
            self._interruptions.pop().set_result(failure.renamed({}))
