"""The engine's thread: takes calls in, steps, and gathers each call's outputs."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue

from ..engine.loop import Engine, Event
from ..engine.startup import open_engine
from ..errors import RequestError, describe_crash
from ..output import Update
from ..request import Request
from ..settings import Settings
from ..text.planning import Plan
from .source import Cancel, Emit
from .stats import Stats

log = logging.getLogger("triton_lm")


class Job:
    """One call's rows, and what they have produced since its last update."""

    def __init__(
        self, plans: list[Plan], emit: Emit, arrival: float, default_timeout: float
    ) -> None:
        self.emit, self.arrival = emit, arrival
        requests = [plan.request for plan in plans]
        self.rows = {p: [p.blank() for _ in range(p.request.num_outputs)] for p in plans}
        self.stream = requests[0].stream
        self.size = sum(request.num_sequences for request in requests)
        self.unfinished = sum(request.num_outputs for request in requests)
        self.timeout = min(request.timeout_seconds or default_timeout for request in requests)
        self.last_token: dict[tuple[Plan, int], float] = {}

    def take(self) -> Update:
        grid = list(self.rows.values())
        self.rows = {plan: [output.blank() for output in row] for plan, row in self.rows.items()}
        return Update(grid, final=not self.unfinished)


class Worker:
    """A Source. Only its thread touches the engine's state; others post to the inbox."""

    def __init__(self, settings: Settings, model_dir: str, stats: Stats) -> None:
        self._settings, self._stats = settings, stats
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._jobs: dict[Plan, Job] = {}
        # Sequences accepted and ended. Each count has one writer, so neither needs a lock.
        self._accepted = self._ended = 0
        self._failure: RequestError | None = None
        loaded: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=(model_dir, loaded), daemon=True)
        self._thread.start()
        loaded.result()

    def submit(self, requests: list[Request], emit: Emit) -> Cancel:
        self.check()
        arrival, settings = time.monotonic(), self._settings
        load, limit = self._accepted - self._ended, settings.max_sequences + settings.max_queue
        if load and load + sum(request.num_sequences for request in requests) > limit:
            problem = f"the queue is full, with {load} of {limit} sequences; retry later"
            raise RequestError("max_queue", problem, "UNAVAILABLE")
        plans = [self._engine.plan(request) for request in requests]
        job = Job(plans, emit, arrival, settings.request_timeout)
        self._accepted += job.size
        self._inbox.put(partial(self._start, job))
        cancelled = RequestError("", "the request was cancelled", "CANCELLED")
        return partial(self._inbox.put, partial(self._end, job, cancelled))

    def check(self) -> None:
        if self._failure:
            raise self._failure.renamed({})

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _run(self, model_dir: str, loaded: Future[None]) -> None:
        try:
            with open_engine(self._settings, model_dir) as engine:
                self._engine: Engine = engine
                self._stats.read(engine)
                loaded.set_result(None)
                while self._turn():
                    pass
                self._fail(RequestError("", "the model is unloading", "UNAVAILABLE"))
        except BaseException as error:
            if loaded.done():
                raise
            loaded.set_exception(error)

    def _turn(self) -> bool:
        """Read the inbox, then step. False once closed."""
        wait = not self._jobs
        try:
            while True:
                try:
                    action = self._inbox.get(block=wait)
                except Empty:
                    break
                if action is None:
                    return False
                action()
                wait = False
            if self._failure:
                return True
            now = time.monotonic()
            for job in {job for job in self._jobs.values() if now > job.arrival + job.timeout}:
                problem = f"the deadline of {job.timeout:g} seconds passed"
                self._end(job, RequestError("timeout_seconds", problem, "UNAVAILABLE"))
            self._stats.read(self._engine)
            self._deliver(self._engine.step())
            self._stats.read(self._engine)
        except BaseException as error:  # after a device error, no later step can be trusted
            log.error("the engine has failed: %s", describe_crash(error))
            problem = f"the engine has failed ({type(error).__name__}); restart or reload the model"
            self._fail(RequestError("", problem, "INTERNAL"))
        return True

    def _start(self, job: Job) -> None:
        self._jobs.update(dict.fromkeys(job.rows, job))
        if self._failure:
            return self._end(job, self._failure)
        for plan, row in job.rows.items():
            self._engine.add(plan)
            self._stats.count("prompt_tokens", row[0].num_input_tokens)
        return None

    def _deliver(self, events: list[Event]) -> None:
        now, stats = time.monotonic(), self._stats
        touched: dict[Job, None] = {}
        for plan, index, news in events:
            if (job := self._jobs.get(plan)) is None:
                continue
            if isinstance(news, RequestError):
                touched.pop(job, None)
                self._end(job, news)
                continue
            job.rows[plan][index].extend(news)
            job.unfinished -= bool(news.finish_reason)
            touched[job] = None
            if count := len(news.tokens):
                stats.count("generated_tokens", count)
                if last := job.last_token.get((plan, index)):
                    stats.observe("inter_token", (now - last) / count)
                else:
                    stats.observe("first_token", now - job.arrival)
                job.last_token[plan, index] = now
        for job in touched:
            if not job.unfinished:
                stats.observe("request", now - job.arrival)
                self._end(job, job.take())
            elif job.stream:
                job.emit(job.take())

    def _end(self, job: Job, ending: Update | RequestError) -> None:
        if all(self._jobs.pop(plan, None) for plan in job.rows):  # else it has ended already
            self._ended += job.size
            job.emit(ending)
            for plan in () if self._failure else job.rows:
                self._engine.abort(plan)

    def _fail(self, failure: RequestError) -> None:
        self._failure = failure
        self._stats.clear_gauges()
        for job in set(self._jobs.values()):
            self._end(job, failure)
