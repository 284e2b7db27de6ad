"""Tracks the calls that an engine has accepted, limits their number, and ends each just once."""

import threading
import time
from collections.abc import Callable

from ..api.errors import RequestError
from ..api.output import Output, Update
from ..api.request import Request
from ..api.settings import Settings
from ..text.plan import Plan
from .source import Emit


class Job:
    """One call's rows, and what they have produced since its last update."""

    def __init__(self, requests: list[Request], emit: Emit, default_timeout: float) -> None:
        self.emit, self.arrival = emit, time.monotonic()
        self.stream = requests[0].stream
        self.size = sum(request.num_sequences for request in requests)
        self.timeout = min(request.timeout_seconds or default_timeout for request in requests)
        self.ended = False
        # The rest belongs to the engine's thread.
        self.rows: dict[Plan, list[Output]] = {}
        self.unfinished = sum(request.num_outputs for request in requests)
        self.last_token: dict[tuple[Plan, int], float] = {}

    def take(self) -> Update:
        grid = list(self.rows.values())
        self.rows = {plan: [output.blank() for output in row] for plan, row in self.rows.items()}
        return Update(grid, final=not self.unfinished)


class Jobs:
    """Any thread can end a job, so a deadline or a cancellation works even if a step hangs."""

    def __init__(self, settings: Settings, on_end: Callable[[Job], None]) -> None:
        self._limit = settings.max_sequences + settings.max_queue
        self._on_end = on_end
        self._lock = threading.Lock()  # held while emitting, so that nothing follows an ending
        self._open: set[Job] = set()
        self._load = 0  # sequences

    def accept(self, job: Job) -> None:
        with self._lock:
            if self._load and self._load + job.size > self._limit:
                problem = f"the queue is full, with {self._load} of {self._limit} sequences"
                raise RequestError("max_queue", f"{problem}; retry later", "UNAVAILABLE")
            self._open.add(job)
            self._load += job.size

    def send(self, job: Job, update: Update | None) -> None:
        with self._lock:
            if not job.ended:
                job.emit(update)

    def end(self, job: Job, ending: Update | RequestError) -> None:
        """Does nothing if the job has ended already."""
        with self._lock:
            if not job.ended:
                job.emit(ending)
                job.ended = True
                self._open.remove(job)
                self._load -= job.size
                self._on_end(job)

    def end_all(self, error: RequestError) -> None:
        for job in self._snapshot():
            self.end(job, error)

    def end_overdue(self) -> None:
        now = time.monotonic()
        for job in self._snapshot():
            if now > job.arrival + job.timeout:
                problem = f"the deadline of {job.timeout:g} seconds passed"
                self.end(job, RequestError("timeout_seconds", problem, "UNAVAILABLE"))

    def _snapshot(self) -> list[Job]:
        with self._lock:
            return list(self._open)
