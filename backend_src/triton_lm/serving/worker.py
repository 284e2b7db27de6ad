"""The engine's thread, and the threads around it that prepare its requests and watch its steps."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue

from ..api.errors import RequestError, as_request_error, describe_crash
from ..api.output import Update
from ..api.request import Request
from ..api.settings import Settings
from ..engine.loop import Engine, Event
from ..engine.resizing import POLL_SECONDS, CacheResizer
from ..engine.startup import open_engine
from ..executor.interface import DeviceError
from ..text.plan import Plan
from ..text.sandbox import STACK_BYTES
from .answers import Answers, Check, has_schema
from .jobs import Job, Jobs
from .lanes import Lanes
from .source import Cancel, Emit, cancelled, unloading
from .stats import Stats

log = logging.getLogger("triton_lm")

_WATCH_SECONDS = 0.05
_RESIZE_SECONDS = 60  # that a resize of the cache may take, beyond the limit for a step


class Worker:
    """A Source. Only its thread touches the engine's state; others post to the inbox."""

    def __init__(self, settings: Settings, name: str, model_dir: str, stats: Stats) -> None:
        self._settings, self._stats = settings, stats
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._jobs = Jobs(settings, on_end=lambda job: self._inbox.put(partial(self._drop, job)))
        self._job_of: dict[Plan, Job] = {}  # the plans that the engine has
        self._answers: dict[Job, Answers] = {}  # of the jobs that have a schema
        self._lanes = Lanes()
        self._failure: RequestError | None = None
        self._busy_since: float | None = None
        self._closed = threading.Event()
        threading.stack_size(STACK_BYTES)  # the lanes compile what has passed in the sandbox
        loaded: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._run, args=(name, model_dir, loaded), daemon=True
        )
        self._thread.start()
        loaded.result()
        threading.Thread(target=self._watch, daemon=True).start()

    def submit(self, requests: list[Request], emit: Emit) -> Cancel:
        self.check()
        requests = self._engine.planner.defaults.with_search(requests)
        size = sum(len(repr(request.changed())) for request in requests)
        guided = any(request.is_guided for request in requests)
        job = Job(requests, emit, self._settings.request_timeout)
        self._jobs.accept(job)
        try:
            self._lanes.submit(partial(self._prepare, job, requests), size, guided)
        except RuntimeError as error:  # no thread could start
            self._jobs.end(job, as_request_error(error))
        return partial(self._jobs.end, job, cancelled())

    def check(self) -> None:
        if failure := self._failure or self._stuck():
            raise failure.renamed({})

    def is_ready(self) -> bool:
        return not (self._failure or self._stuck())

    def close(self) -> None:
        self._closed.set()
        self._lanes.close()
        self._jobs.end_all(unloading())
        self._inbox.put(None)
        while self._thread.is_alive() and not self._stuck():
            self._thread.join(_WATCH_SECONDS)

    def _prepare(self, job: Job, requests: list[Request]) -> None:
        """On a lane: tokenize and compile, unless the job ends first."""
        try:
            planner = self._engine.planner
            if requests[0].tokenize_only:
                self._jobs.end(job, Update([[planner.tokenize(each)] for each in requests], True))
                return
            plans = [planner.plan(request) for request in requests if not job.ended]
            self._jobs.send(job, None)
            self._inbox.put(partial(self._start, job, plans))
        except BaseException as error:  # a panic in a library written in Rust is no Exception
            self._jobs.end(job, as_request_error(error))

    def _stuck(self) -> RequestError | None:
        if failure := self._engine.executor.failure():
            return RequestError("", f"{failure}; restart or reload the model", "UNAVAILABLE")
        since, limit = self._busy_since, self._settings.step_timeout
        if since is None or time.monotonic() - since <= limit:
            return None
        problem = f"a step has run for longer than step_timeout, which is {limit} seconds"
        return RequestError("", f"{problem}; restart or reload the model", "UNAVAILABLE")

    def _watch(self) -> None:
        """End jobs that are overdue or behind a stuck step, which would block an unload."""
        was_stuck = False
        while not self._closed.wait(_WATCH_SECONDS):
            self._jobs.end_overdue()
            if stuck := self._stuck():
                if not was_stuck:
                    log.error("%s", stuck)
                self._jobs.end_all(stuck)
            was_stuck = bool(stuck)

    def _run(self, name: str, model_dir: str, loaded: Future[None]) -> None:
        try:
            with open_engine(self._settings, model_dir, name) as engine:
                self._engine: Engine = engine
                self._resizer = CacheResizer(engine)
                self._stats.read(engine)
                loaded.set_result(None)
                while self._turn():
                    pass
        except BaseException as error:
            if loaded.done():
                raise
            loaded.set_exception(error)

    def _turn(self) -> bool:
        """Read the inbox, then step. False once closed."""
        wait = bool(self._failure) or not self._engine.busy
        try:
            while True:
                try:
                    action = self._inbox.get(wait, POLL_SECONDS)
                except Empty:
                    break
                if action is None:
                    return False
                action()
                wait = False
            if self._engine.executor.failure() and not self._failure:
                raise DeviceError(self._engine.executor.failure())
            if not self._failure:
                self._stats.read(self._engine)
                self._busy_since = time.monotonic() + _RESIZE_SECONDS
                self._deliver(self._resizer.poll())
                self._busy_since = time.monotonic()
                self._deliver(self._engine.step())
                self._stats.read(self._engine)
        except BaseException as error:  # after a device error, no later step can be trusted
            log.error("the engine has failed: %s", describe_crash(error))
            # After a CUDA error, only the end of this process frees the memory for a new one.
            problem = f"the engine has failed ({type(error).__name__}); unload and load the model"
            self._failure = RequestError("", problem, "INTERNAL")
            if self._engine.executor.failure():  # which says more
                self._failure = self._stuck() or self._failure
            self._stats.clear_gauges()
            self._jobs.end_all(self._failure)
            self._engine.executor.close()  # the reload that mends it needs the memory
        self._busy_since = None
        return True

    def _start(self, job: Job, plans: list[Plan]) -> None:
        if self._failure:
            self._jobs.end(job, self._failure)
        if job.ended:
            return
        try:
            if any(has_schema(plan.request) for plan in plans):
                self._answers[job] = Answers(plans)
            for plan in plans:
                job.rows[plan] = [plan.blank() for _ in range(plan.request.num_outputs)]
                self._job_of[plan] = job
                self._engine.add(plan, group=job)
                self._stats.count("prompt_tokens", job.rows[plan][0].num_input_tokens)
        except BaseException as error:
            self._jobs.end(job, as_request_error(error))

    def _drop(self, job: Job) -> None:
        """Free what an ended job still holds."""
        self._answers.pop(job, None)
        for plan in job.rows:
            del self._job_of[plan]
            if not self._failure:
                self._engine.abort(plan)

    def _deliver(self, events: list[Event]) -> None:
        by_job: defaultdict[Job, list[Event]] = defaultdict(list)
        for event in events:
            by_job[self._job_of[event.plan]].append(event)
        for job, its_events in by_job.items():
            try:
                self._update(job, its_events)
            except Exception as error:
                self._jobs.end(job, as_request_error(error))

    def _update(self, job: Job, events: list[Event]) -> None:
        now, stats = time.monotonic(), self._stats
        for plan, index, output in events:
            if isinstance(output, RequestError):
                self._jobs.end(job, output)
                return
            job.rows[plan][index].extend(output)
            job.unfinished -= bool(output.finish_reason)
            if count := len(output.tokens):
                stats.count("generated_tokens", count)
                if last := job.last_token.get((plan, index)):
                    stats.observe("inter_token", (now - last) / count)
                else:
                    stats.observe("first_token", now - job.arrival)
                job.last_token[plan, index] = now
        if job.stream or not job.unfinished:
            self._flush(job)

    def _flush(self, job: Job) -> None:
        """Send a job's new output, once any call or finished answer in it has been checked."""
        answers = self._answers.get(job)
        if answers and answers.is_checking:
            answers.is_behind = True
            return
        update = job.take()
        if answers and (checks := answers.checks(update)):
            answers.is_checking = True
            self._lanes.submit_check(partial(self._check, job, update, checks))
        else:
            self._send(job, update)

    def _send(self, job: Job, update: Update) -> None:
        if update.final:
            self._jobs.end(job, update)
        else:
            self._jobs.send(job, update)

    def _check(self, job: Job, update: Update, checks: list[Check]) -> None:
        """On a lane."""
        try:
            for check in checks:
                if job.ended:
                    return
                check()
            self._send(job, update)
            self._inbox.put(partial(self._catch_up, job))
        except BaseException as error:
            self._jobs.end(job, as_request_error(error))

    def _catch_up(self, job: Job) -> None:
        """After a check, send what the job has produced during it."""
        if job.ended:
            return
        answers = self._answers[job]
        answers.is_checking = False
        if answers.is_behind:
            answers.is_behind = False
            try:
                self._flush(job)
            except Exception as error:
                self._jobs.end(job, as_request_error(error))
