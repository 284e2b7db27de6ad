"""Runs a measurement in a process of its own, so that a crash or a hang costs only its row."""

import inspect
import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import psutil

from triton_lm.api.errors import first_line

_CLEAN_UP_SECONDS = 3


class TimedOut(RuntimeError):
    pass


class Subprocess:
    """Calls functions in another process, since a CUDA error spoils its whole process."""

    def __init__(self) -> None:
        self._process: Any = None

    def call(self, seconds: float, function: Callable[..., Any], *arguments: Any) -> Any:
        """Raises RuntimeError on any failure. The next call then gets a new process."""
        (result,) = self.stream(seconds, function, *arguments)
        return result

    def stream(self, seconds: float, function: Callable[..., Any], *arguments: Any) -> Iterator:
        """As `call`, but passes on each item of a generator as soon as it is made."""
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs,))
            self._process.start()
            theirs.close()
        deadline = time.monotonic() + seconds
        try:
            self._pipe.send((function, arguments))
            while self._pipe.poll(max(0, deadline - time.monotonic())):
                kind, value = self._pipe.recv()
                if kind == "end":
                    return
                if kind == "error":
                    raise RuntimeError(value)
                yield value
            raise TimedOut(f"over {seconds:.0f} s")
        except (EOFError, OSError):
            self.stop()
            raise RuntimeError("its process crashed") from None
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        descendants = []
        if process.is_alive():
            descendants = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        process.join()
        # A server of ours ends with its parent, and removes its files. vLLM's engine stays.
        for survivor in psutil.wait_procs(descendants, _CLEAN_UP_SECONDS)[1]:
            with suppress(psutil.NoSuchProcess):
                survivor.kill()


def _serve(pipe: Connection) -> None:
    while True:
        function, arguments = pipe.recv()
        try:
            result = function(*arguments)
            for item in result if inspect.isgenerator(result) else [result]:
                pipe.send(("item", item))
            pipe.send(("end", None))
        except Exception as error:  # a peer may lack a shape, and a card the memory
            traceback.print_exc()
            pipe.send(("error", f"{type(error).__name__}: {first_line(error)}"))
