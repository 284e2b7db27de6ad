"""Threads for parsing, tokenizing and encoding, by size: a large request delays only large ones."""

import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import TypeVar

T = TypeVar("T")

SMALL = 8 << 10  # bytes of input that take a few milliseconds, unless they hold a guide
LARGE = 256 << 10
# A guide's size does not bound its cost, so one may hold a thread up to the sandbox's limit. So may
# the check of an answer.
_SANDBOX_THREADS = 4
# A thread that lets go of the GIL, as the engine's does in each torch call, gets it back from a
# busy thread only after the switch interval. At Python's 5 ms, one step would take seconds.
_SHORT_SWITCH_SECONDS = 0.0001
_USUAL_SWITCH_SECONDS = sys.getswitchinterval()
_lock = threading.Lock()
_costly_tasks = 0


class Lanes:
    """A lane for each class of size and kind of work. Threads start when they are first needed."""

    def __init__(self) -> None:
        self._lanes = {
            (size, compiles): ThreadPoolExecutor(_SANDBOX_THREADS if compiles else 1)
            for size in range(3)
            for compiles in (False, True)
        }
        self._checks = ThreadPoolExecutor(_SANDBOX_THREADS)

    def submit(self, work: Callable[[], T], size: int, compiles: bool = False) -> Future[T]:
        """`size` is the input's, in bytes. `compiles` says that it holds a guide."""

        def run() -> T:
            with _switching_often() if size > SMALL or compiles else nullcontext():
                return work()

        return self._lanes[(size > SMALL) + (size > LARGE), compiles].submit(run)

    def submit_check(self, work: Callable[[], T]) -> Future[T]:
        """Checks of finished answers have their own lane, so that none waits for a new guide."""
        return self._checks.submit(work)

    def close(self) -> None:
        for lane in (*self._lanes.values(), self._checks):
            lane.shutdown(wait=False, cancel_futures=True)


@contextmanager
def _switching_often() -> Iterator[None]:
    def count(change: int) -> None:
        global _costly_tasks
        with _lock:
            _costly_tasks += change
            sys.setswitchinterval(_SHORT_SWITCH_SECONDS if _costly_tasks else _USUAL_SWITCH_SECONDS)

    count(1)
    try:
        yield
    finally:
        count(-1)
