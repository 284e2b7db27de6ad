"""Turns the engine's times for a traced call into the spans queue, prefill and decode."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ..engine.request import EngineOutput, EngineRequest, Phase
from ..tracing import current_span

_Times = dict[Phase, float]  # when one request began each phase


class Phases:
    def __init__(self) -> None:
        self._traced: dict[int, _Times] = {}  # by request id

    @contextmanager
    def following(self, requests: Sequence[EngineRequest]) -> Iterator[None]:
        """Around one call's time in the engine. A phase begins with the first row to reach it."""
        span = current_span.get()
        if not (span and requests):
            yield
            return
        starts = [("queue", time.monotonic())]
        self._traced |= {request.id: {} for request in requests}
        try:
            yield
        finally:
            rows = [self._traced.pop(request.id) for request in requests]
            phases: tuple[Phase, ...] = ("prefill", "decode")
            for phase in phases:
                if reached := [times[phase] for times in rows if phase in times]:
                    starts.append((phase, min(reached)))
            now = time.monotonic()  # for a row that the stub has ended, as at a stop word
            span.add_children(starts, end=max(times.get("end", now) for times in rows))

    def note(self, step: EngineOutput) -> None:
        for request_id, phase, seconds in step.phases if self._traced else ():
            if request_id in self._traced:
                self._traced[request_id].setdefault(phase, seconds)
