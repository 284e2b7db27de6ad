"""A Source that passes requests to the model that holds the engine, through BLS.

Decoupled BLS in Triton 2.51 deadlocks under load in two ways, both between the GIL and its locks:
- when an iterator gets a response while its reader is waking up for the one before. So no call
  here has more than one response after its first, and a stream's chunks are pulled one by one;
- when Triton's cleanup thread drops the last reference to an iterator. So we keep ours a while.
"""

import logging
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from weakref import WeakSet

import numpy as np
import triton_python_backend_utils as pb_utils

from ..contracts import relay
from ..errors import RequestError, describe_crash
from ..output import Update
from ..request import Request
from .source import Cancel, Emit

log = logging.getLogger("triton_lm")

_KEEP_SECONDS = 10


class Forwarder:
    """The engine is looked up by each call: models load in parallel, and may come and go."""

    def __init__(self, engine: str, flush: Callable[[], None]) -> None:
        self._engine, self._flush = engine, flush
        self._spent: deque[tuple[float, object]] = deque()  # finished iterators, oldest first
        self._lock = threading.Lock()
        threading.stack_size(1 << 20)  # `serve` raises the default a great deal
        self._threads: WeakSet[threading.Thread] = WeakSet()

    def submit(self, requests: list[Request], emit: Emit) -> Cancel:
        ticket, started = secrets.token_hex(16), threading.Event()
        whole, name = relay.pack_call(ticket, requests), relay.pack_call(ticket, [])

        def generate() -> None:
            ending: Update | RequestError = self._unavailable("it stopped answering")
            try:
                replies = self._call(relay.START, whole)
                first = next(replies)
                started.set()
                while first is None and requests[0].stream:
                    # A draining server refuses pulls. The ending then brings the rest.
                    *_, chunk = self._call(relay.PULL, name)
                    if not isinstance(chunk, Update) or chunk.final:
                        break
                    emit(chunk)
                    self._flush()  # pulls and sends share Triton's threads, and pulls would win
                ending = [first, *replies][-1] or ending
            except Exception as error:
                log.error("forwarding failed: %s", describe_crash(error))
            finally:
                started.set()
                emit(ending)

        def cancel() -> None:
            started.wait()  # or the cancellation could overtake the request
            list(self._call(relay.CANCEL, name))

        self._spawn(generate)
        return partial(self._spawn, cancel)

    def check(self) -> None:
        """The engine's own model reports on the engine."""

    def close(self) -> None:
        with self._lock:
            threads = list(self._threads)
        for thread in threads:
            thread.join()

    def _spawn(self, work: Callable[[], None]) -> None:
        # Not a ThreadPoolExecutor: before Python 3.12 it can queue work behind blocked threads.
        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        with self._lock:
            self._threads.add(thread)

    def _call(self, verb: str, payload: bytes) -> Iterator[relay.Reply]:
        request = pb_utils.InferenceRequest(
            model_name=self._engine,
            inputs=[pb_utils.Tensor("text_input", np.array([[payload]], object))],
            requested_output_names=["text_output"],
            parameters={relay.PARAMETER: verb},
        )
        try:
            responses = request.exec(decoupled=True)
        except pb_utils.TritonModelException as error:
            yield self._unavailable(str(error))
            return
        for response in responses:
            if response.has_error():
                yield self._unavailable(response.error().message())
            for tensor in response.output_tensors():
                yield relay.unpack_reply(tensor.as_numpy().item())
        with self._lock:
            self._spent.append((time.monotonic(), responses))
            while self._spent[0][0] < time.monotonic() - _KEEP_SECONDS:
                self._spent.popleft()

    def _unavailable(self, cause: str) -> RequestError:
        problem = f"the model {self._engine!r}, which holds the engine, is not loaded or not ready"
        return RequestError("", f"{problem}: {cause}", "UNAVAILABLE")
