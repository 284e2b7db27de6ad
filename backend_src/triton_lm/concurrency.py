"""Keeps an event loop, which all requests share, responsive to each of them."""

import asyncio
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Literal, TypeVar

T = TypeVar("T")

SMALL = 8 << 10  # bytes that take a few milliseconds to parse, tokenize or encode
_LARGE = 256 << 10
# A thread that lets go of the GIL, as the loop's does for each response, gets it back from a busy
# thread only after the switch interval. Python's 5 ms would allow 200 responses a second.
_SHORT_SWITCH_SECONDS = 0.0001
_USUAL_SWITCH_SECONDS = sys.getswitchinterval()
_WRITERS_AT_ONCE = 8

Kind = Literal["codec", "tokenizer", "sandbox"]
# Work in the sandbox can take up to its limit, whatever its size.
_THREADS: dict[Kind, int] = {"codec": 1, "tokenizer": 1, "sandbox": 4}
# Work waits only for work of its own kind and size class. Threads start when they are first needed.
_pools = {
    (kind, size_class): ThreadPoolExecutor(threads)
    for kind, threads in _THREADS.items()
    for size_class in range(3)
}
_lock = threading.Lock()
_num_busy_threads = 0


async def off_loop(work: Callable[[], T], size: int, kind: Kind = "codec") -> T:
    """`size` is about how many bytes the work reads or writes. Quick work is done in place."""
    if size <= SMALL and kind != "sandbox":
        return work()

    def run() -> T:
        with switching_often():
            return work()

    size_class = (size > SMALL) + (size > _LARGE)
    return await asyncio.wrap_future(_pools[kind, size_class].submit(run))


@contextmanager
def switching_often() -> Iterator[None]:
    """For a thread that runs Python beside one that must not wait for the GIL."""

    def count(change: int) -> None:
        global _num_busy_threads
        with _lock:
            _num_busy_threads += change
            is_busy = _num_busy_threads > 0
            sys.setswitchinterval(_SHORT_SWITCH_SECONDS if is_busy else _USUAL_SWITCH_SECONDS)

    count(1)
    try:
        yield
    finally:
        count(-1)


class Turns:
    """Lets only a few streams write between two rounds of the loop's other work.

    Hundreds that wrote in a row would hold up new requests, and the reading of their own tokens.
    What a stream gets while it waits for its turn goes out as one chunk.
    """

    def __init__(self) -> None:
        self._writers = asyncio.Semaphore(_WRITERS_AT_ONCE)

    async def wait(self) -> None:
        async with self._writers:
            await asyncio.sleep(0)
