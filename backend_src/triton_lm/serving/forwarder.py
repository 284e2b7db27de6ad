"""A Source that passes requests to the model that holds the engine, through BLS."""

import logging
import secrets
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import triton_python_backend_utils as pb_utils

from ..contracts import relay
from ..errors import RequestError, describe_crash
from ..output import Update
from ..request import Request
from .source import Cancel, Emit

log = logging.getLogger("triton_lm")

_MAX_THREADS = 8192  # each call in flight blocks one; the engine's queue is the real limit


class Forwarder:
    """The engine is looked up by each call: models load in parallel, and may come and go."""

    def __init__(self, engine: str) -> None:
        self._engine = engine
        self._threads = ThreadPoolExecutor(_MAX_THREADS)

    def submit(self, requests: list[Request], emit: Emit) -> Cancel:
        ticket, answered = secrets.token_hex(16), threading.Event()
        payload = relay.pack_call(ticket, requests)

        def generate() -> None:
            ending: Update | RequestError = self._unavailable("it stopped answering")
            try:
                for reply in self._call(relay.GENERATE, payload):
                    answered.set()
                    if isinstance(reply, Update) and not reply.final:
                        emit(reply)
                    elif reply is not None:
                        ending = reply
            except pb_utils.TritonModelException as error:
                ending = self._unavailable(str(error))
            except Exception as error:
                log.error("forwarding failed: %s", describe_crash(error))
            finally:
                answered.set()
                emit(ending)

        def cancel() -> None:
            answered.wait()  # or the cancellation could overtake the request
            list(self._call(relay.CANCEL, relay.pack_call(ticket, [])))

        def start_cancel() -> None:
            self._threads.submit(cancel)

        self._threads.submit(generate)
        return start_cancel

    def check(self) -> None:
        """The engine's own model reports on the engine."""

    def close(self) -> None:
        self._threads.shutdown()

    def _call(self, verb: str, payload: bytes) -> Iterator[relay.Reply]:
        request = pb_utils.InferenceRequest(
            model_name=self._engine,
            inputs=[pb_utils.Tensor("text_input", np.array([[payload]], object))],
            requested_output_names=["text_output"],
            parameters={relay.PARAMETER: verb},
        )
        for response in request.exec(decoupled=True):
            if response.has_error():
                yield self._unavailable(response.error().message())
            for tensor in response.output_tensors():
                yield relay.unpack_reply(tensor.as_numpy().item())

    def _unavailable(self, cause: str) -> RequestError:
        problem = f"the model {self._engine!r}, which holds the engine, is not loaded or not ready"
        return RequestError("", f"{problem}: {cause}", "UNAVAILABLE")
