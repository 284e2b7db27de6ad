"""A Source that passes requests to the model that holds the engine, through BLS.

Decoupled BLS in Triton 2.51 deadlocks under load in two ways, both between the GIL and its locks:
- when an iterator gets a response while its reader is waking up for the one before. So no call
  here has more than one response after its first, and a stream's updates are pulled one by one;
- when Triton's cleanup thread drops the last reference to an iterator. So we keep ours a while.
"""

import logging
import math
import re
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

import numpy as np
import triton_python_backend_utils as pb_utils

from ..api.errors import RequestError, describe_crash
from ..api.output import Update
from ..api.request import Request
from ..api.versions import versions_of
from ..contracts import relay
from .source import Cancel, Emit

log = logging.getLogger("triton_lm")

_KEEP_SECONDS = 10
_NOT_READY = re.compile("not ready|unknown model")  # in the words of Triton 2.51 and of 2.71
_NEWEST = -1  # as a version, for Triton
_FRESH_SECONDS = 0.5  # how long the engine's readiness is trusted
_PATIENCE_SECONDS = 0.05  # how long `is_ready` waits for a new answer, which usually takes 1 ms


class _NotLoaded(RequestError):
    """Triton has refused a call, which therefore never reached the engine."""


class Forwarder:
    """The engine is looked up by each call: models load in parallel, and may come and go.

    A call goes to the engine's version that has our own number. While that one is not loaded,
    as during a rollback, requests that name no version must not be lost, so the newest answers.
    """

    def __init__(self, engine: str, flush: Callable[[], None], name: str, folder: Path) -> None:
        """`name` is that of the forwarding model, and `folder` that of its version."""
        self._engine, self._flush = engine, flush
        self._name = name
        self._model_dir = folder.parent
        self._version = int(folder.name)
        self._spent: deque[tuple[float, object]] = deque()  # finished iterators, oldest first
        self._lock = threading.Lock()
        # `serve` raises the default a great deal. From Python 3.12, parsing deeply nested JSON
        # overflows a much smaller stack before it raises RecursionError.
        threading.stack_size(8 << 20)
        self._threads: WeakSet[threading.Thread] = WeakSet()
        self._engine_ready, self._fresh_until = True, 0.0

    def submit(self, requests: list[Request], emit: Emit) -> Cancel:
        ticket, started = secrets.token_hex(16), threading.Event()
        whole, name = relay.pack_call(ticket, requests), relay.pack_call(ticket, [])

        version = self._version

        def generate() -> None:
            nonlocal version
            ending: Update | RequestError = self._unavailable("it stopped answering")
            lost: RequestError | None = None
            try:
                replies = self._call(version, relay.START, whole)
                first = next(replies)
                if isinstance(first, _NotLoaded) and self._is_newest():
                    list(replies)
                    version = _NEWEST
                    replies = self._call(version, relay.START, whole)
                    first = next(replies)
                started.set()
                while first is None and requests[0].stream:
                    # A draining server refuses pulls. The ending then brings the rest.
                    *_, update = self._follow_up(version, relay.PULL, name)
                    if isinstance(update, RequestError) and update.code == "INTERNAL":
                        lost = update  # the ending would hide the gap that this update leaves
                        cancel()
                    if not isinstance(update, Update) or update.final:
                        break
                    emit(update)
                    self._flush()  # pulls and sends share Triton's threads, and pulls would win
                ending = [first, *replies][-1] or ending
            except Exception as error:
                log.error("forwarding failed: %s", describe_crash(error))
            finally:
                started.set()
                emit(lost or ending)

        def cancel() -> None:
            started.wait()  # or the cancellation could overtake the request
            self._follow_up(version, relay.CANCEL, name)

        self._spawn(generate)
        return partial(self._spawn, cancel)

    def check(self) -> None:
        """Relay the health check. Its one response is "ok" or a plain Triton error."""
        ask = partial(self._call, verb=relay.HEALTH, payload=b"", unpack=lambda _: None)
        replies = list(ask(self._version))
        if _refused(replies) and self._is_newest():
            replies = list(ask(_NEWEST))
        for reply in replies:
            if isinstance(reply, RequestError):
                raise reply

    def is_ready(self) -> bool:
        """Triton asks on the thread that brings BLS responses, so another thread finds out.

        A timer would not do: Triton stops serving BLS calls before it tells a model to close.
        """
        if time.monotonic() > self._fresh_until:
            self._fresh_until = math.inf  # while the question is under way
            self._spawn(self._refresh_readiness).join(_PATIENCE_SECONDS)
        return self._engine_ready

    def close(self) -> None:
        with self._lock:
            threads = list(self._threads)
        for thread in threads:
            thread.join()

    def _follow_up(self, version: int, verb: str, payload: bytes) -> list[relay.Emission]:
        """A version that is draining takes no calls, but any other passes these on to it."""
        replies = list(self._call(version, verb, payload))
        return list(self._call(_NEWEST, verb, payload)) if _refused(replies) else replies

    def _is_newest(self) -> bool:
        """If not, a request has named our version, and no other may answer it.

        Triton does not tell a model whether a request named its version.
        """
        newer = [version for version in versions_of(self._model_dir) if version > self._version]
        return not any(_is_loaded(self._name, version) for version in newer)

    def _refresh_readiness(self) -> None:
        try:
            versions = (self._version, _NEWEST)
            self._engine_ready = any(_is_loaded(self._engine, version) for version in versions)
        finally:
            self._fresh_until = time.monotonic() + _FRESH_SECONDS

    def _spawn(self, work: Callable[[], None]) -> threading.Thread:
        # Not a ThreadPoolExecutor: before Python 3.12 it can queue work behind blocked threads.
        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        with self._lock:
            self._threads.add(thread)
        return thread

    def _call(
        self,
        version: int,
        verb: str,
        payload: bytes,
        unpack: Callable[[bytes], relay.Emission] = relay.unpack_reply,
    ) -> Iterator[relay.Emission]:
        try:
            responses = _request(self._engine, version, verb, payload).exec(decoupled=True)
        except pb_utils.TritonModelException as error:
            yield self._unavailable(str(error))
            return
        for response in responses:
            if response.has_error():
                yield self._unavailable(response.error().message())
            for tensor in response.output_tensors():
                yield unpack(tensor.as_numpy().item())
        with self._lock:
            self._spent.append((time.monotonic(), responses))
            while self._spent[0][0] < time.monotonic() - _KEEP_SECONDS:
                self._spent.popleft()

    def _unavailable(self, cause: str) -> RequestError:
        problem = f"the model {self._engine!r}, which holds the engine, is not loaded or not ready"
        kind = _NotLoaded if _NOT_READY.search(cause) else RequestError
        return kind("", f"{problem}: {cause}", "UNAVAILABLE")


def _refused(replies: list[relay.Emission]) -> bool:
    return any(isinstance(reply, _NotLoaded) for reply in replies)


def _request(model: str, version: int, verb: str, payload: bytes) -> Any:
    return pb_utils.InferenceRequest(
        model_name=model,
        model_version=version,
        inputs=[pb_utils.Tensor("text_input", np.array([[payload]], object))],
        requested_output_names=["text_output"],
        parameters={relay.PARAMETER: verb},
    )


def _is_loaded(model: str, version: int) -> bool:
    """Ask Triton whether a model is ready, which is the first step of any BLS call.

    The call cancels nothing, and gets no further at all if the model is decoupled. We cannot use
    `is_model_ready`: while the server starts or stops, its error corrupts shared memory.
    """
    try:
        response = _request(model, version, relay.CANCEL, relay.pack_call("", [])).exec()
    except pb_utils.TritonModelException:
        return False
    return not (response.has_error() and _NOT_READY.search(response.error().message()))
