"""The class that Triton's Python backend loads. It hands everything to one event loop."""

import asyncio
import logging
import threading
from collections.abc import Coroutine
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, TypeVar

import numpy as np
import triton_python_backend_utils as pb_utils

from .. import import_cache
from ..api.errors import SetupError
from ..logs import log, log_to

T = TypeVar("T")

_CLOSE_SECONDS = 10
_CANNOT_CLOSE = (
    f"an instance has not closed after {_CLOSE_SECONDS} seconds. If `count` was lowered while it "
    "had requests, they and the load will never end: restart Triton, and restamp to lower `count`"
)
# `serve` raises the default a great deal. From Python 3.12, parsing deeply nested JSON overflows a
# much smaller stack before it raises RecursionError.
_STACK_BYTES = 8 << 20


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        log_to(partial(_log_to_triton, args["model_name"]))
        import_cache.install()
        threading.stack_size(_STACK_BYTES)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._resources = AsyncExitStack()
        try:
            _check_numpy()
            from .model import open_model  # only now, so that a missing package gets the remedy

            self._model = self._wait_for(self._resources.enter_async_context(open_model(args)))
        except (SetupError, ModuleNotFoundError) as error:
            is_missing = isinstance(error, ModuleNotFoundError)
            remedy = "; install triton-lm in the Python that Triton uses" if is_missing else ""
            log.error("cannot load: %s%s", error, remedy)
            raise pb_utils.TritonModelException(f"{error}{remedy}") from None

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            asyncio.run_coroutine_threadsafe(self._model.take(request), self._loop)

    def is_ready(self) -> bool:
        """Triton 26.03 and later ask each instance before every BLS call, so it must not wait."""
        return self._model.is_ready()

    def finalize(self) -> None:
        """Triton 2.51 has stopped serving responses by now, so any late one hangs.

        We must not give up on it: if we return with one pending, the whole server crashes.
        """
        alarm = threading.Timer(_CLOSE_SECONDS, log.error, [_CANNOT_CLOSE])
        alarm.start()
        try:
            self._wait_for(self._model.close())
        finally:
            alarm.cancel()
        self._wait_for(self._resources.aclose())

    def _wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


def _log_to_triton(model_name: str, level: int, text: str) -> None:
    logger = pb_utils.Logger
    writers = {logging.INFO: logger.log_info, logging.WARNING: logger.log_warn}
    line = f"{model_name}: {text}".encode(errors="backslashreplace").decode()
    writers.get(level, logger.log_error)(line)


def _check_numpy() -> None:
    """With numpy 2, the stub of Triton 2.51 and older corrupts tensors without a word."""
    sent = np.array([1, 2, 3], np.int32)
    try:
        intact = np.array_equal(np.from_dlpack(pb_utils.Tensor("check", sent)), sent)
    except Exception:
        intact = False
    if not intact and not np.__version__.startswith("1."):
        raise SetupError(f"this Triton cannot use numpy {np.__version__}; pip install 'numpy<2'")
