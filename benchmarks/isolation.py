"""Runs a measurement in a process of its own, so that a crash or a hang costs only its row."""

import multiprocessing
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import psutil

from triton_lm.api.errors import first_line


class Subprocess:
    """Calls functions in another process, since a CUDA error spoils its whole process."""

    def __init__(self) -> None:
        self._process: Any = None

    def call(self, seconds: float, function: Callable[..., Any], *arguments: Any) -> Any:
        """Raises RuntimeError on any failure. The next call then gets a new process."""
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs,))
            self._process.start()
            theirs.close()
        try:
            self._pipe.send((function, arguments))
            answered = self._pipe.poll(seconds)
            problem, result = self._pipe.recv() if answered else (f"over {seconds:.0f} s", None)
        except (EOFError, OSError):
            problem = "its process crashed"
        if problem:
            self.stop()
            raise RuntimeError(problem)
        return result

    def stop(self) -> None:
        if self._process is not None:
            if self._process.is_alive():
                for child in psutil.Process(self._process.pid).children(recursive=True):
                    child.kill()  # vLLM's engine
            self._process.kill()
            self._process.join()
            self._process = None


def _serve(pipe: Connection) -> None:
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send(("", function(*arguments)))
        except Exception as error:  # a peer may lack a shape, and a card the memory
            traceback.print_exc()
            pipe.send((f"{type(error).__name__}: {first_line(error)}", None))
