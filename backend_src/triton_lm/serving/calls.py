"""One Triton request, from `execute` to its final response.

Triton's thread makes it. From then on, only the event loop touches it.
"""

import asyncio
import json
import time
from math import prod
from typing import Any

import triton_python_backend_utils as pb_utils

from ..api.errors import RequestError, cancelled, describe_crash
from ..api.request import MAX_BAD_WORDS, MAX_ROWS
from ..contracts.base import Arrays, Message, Tables
from ..logs import log
from .tensors import to_tensors

_MAX_STRINGS = MAX_ROWS * MAX_BAD_WORDS
# Asking whether a call was cancelled is a round trip to Triton, so only so many are asked at once.
_POLL_SECONDS = 0.1
_CALLS_PER_POLL = 32


def read_message(request: Any, contract: Tables) -> Message:
    """On Triton's thread, since the request's tensors last only until `execute` returns."""
    tensors = {}
    for tensor in request.inputs():
        name = tensor.name()
        count = prod(tensor.shape())
        # Triton unpacks strings one by one in Python.
        if count > _MAX_STRINGS and (name, "STRING") in (spec[:2] for spec in contract.inputs):
            raise RequestError(name, f"has {count} items; the limit is {_MAX_STRINGS}")
        tensors[name] = tensor.as_numpy().copy()
    try:
        parameters = json.loads(request.parameters() or "{}")
    except ValueError:
        raise RequestError("parameters", "must be valid UTF-8 and finite numbers") from None
    named = frozenset(request.requested_output_names())
    return Message(
        tensors, parameters, named if len(named) < len(contract.outputs) else frozenset()
    )


class Call:
    """Using a sender after its final response crashes the server, so `finish` drops it."""

    def __init__(self, request: Any) -> None:
        self.arrival = time.monotonic()
        self.id: str = request.request_id()
        self.name = self.id  # by which another request may stop it
        self.parent_span: dict[str, str] | None = None  # if it is traced
        self.ticket: str | None = None  # if it has one, its errors go back as relayed replies
        self.is_counted = True  # in the metrics; a health check or a stop is not
        self.task: asyncio.Task[None] | None = None  # while it can be interrupted
        self.interruption: RequestError | None = None
        self._sender = request.get_response_sender()

    def is_cancelled(self) -> bool:
        return bool(self._sender and self._sender.is_cancelled())

    def interrupt(self, error: RequestError) -> None:
        """Stop its work, and end it with this error."""
        if self.task and not self.interruption:
            self.interruption = error
            self.task.cancel()

    def send(self, arrays: Arrays) -> None:
        self._sender.send(pb_utils.InferenceResponse(to_tensors(arrays)))

    def finish(self, ending: Arrays | RequestError | None) -> None:
        """If it raises, nothing has been sent."""
        response = None
        if isinstance(ending, RequestError):
            code = "INVALID_ARG" if ending.code == "TOO_LONG" else ending.code
            message = str(ending).encode(errors="backslashreplace").decode()
            error = pb_utils.TritonError(message, getattr(pb_utils.TritonError, code))
            response = pb_utils.InferenceResponse(error=error)
        elif ending is not None:
            response = pb_utils.InferenceResponse(to_tensors(ending))
        sender = self._sender
        self._sender = None
        self.task = None
        try:
            sender.send(response, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        except Exception as cause:
            log.error("a final response was lost: %s", describe_crash(cause))


async def watch_for_cancellations(open_calls: dict[Call, None]) -> None:
    """A call that has been asked goes to the end of `open_calls`, so that each gets its turn."""
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        for call in list(open_calls)[:_CALLS_PER_POLL]:
            open_calls[call] = open_calls.pop(call)
            if call.is_cancelled():
                call.interrupt(cancelled())
