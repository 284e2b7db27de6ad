"""The one thread that touches response senders.

Using a sender after its final response crashes the server, and each call on one can wait
milliseconds for the GIL. So they have a single owner, and it is not the engine's thread.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import triton_python_backend_utils as pb_utils

from ..api.errors import RequestError, as_request_error, describe_crash
from ..api.output import Update
from ..contracts.base import Arrays
from ..contracts.relay import Emission
from .lanes import LARGE, Lanes
from .shared_memory import to_tensors
from .source import Cancel
from .stats import Stats

log = logging.getLogger("triton_lm")

_POLL_SECONDS = 0.1
_MAX_WAITING = 256  # replies; beyond this, each call's waiting updates are sent as one

Content = Arrays | RequestError | None  # tensors to send, an error to send, or nothing yet


@dataclass(eq=False)
class Call:
    """One Triton request, from `execute` to its final response."""

    sender: Any
    render: Callable[[Emission], Content]
    cancel: Cancel | None = None
    name: str = ""  # by which another request may cancel it
    counted: bool = True
    chunk_of: str | None = None  # a pull's stream, by name; a pull ends with its first Update
    forwarded: bool = False  # its replies go to another stub, through BLS
    rendering: bool = False  # a large reply is on a lane, and later ones wait for it
    cancelled: bool = False
    closed: bool = False
    arrival: float = field(default_factory=time.monotonic)
    backlog: deque[Emission] = field(default_factory=deque)

    def next_reply(self, merge: bool) -> Emission:
        backlog = self.backlog
        reply = backlog.popleft()
        while merge and backlog and isinstance(reply, Update) and not reply.final:
            if not isinstance(later := backlog[0], Update):
                break
            reply = later.after(reply)
            backlog.popleft()
        return reply


class Responder:
    def __init__(self, stats: Stats | None) -> None:
        self._stats = stats
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._open: set[Call] = set()
        self._lanes = Lanes()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def watch(self, call: Call, cancel: Cancel | None) -> None:
        """Look out for the call's cancellation until it ends. `cancel` may be given later."""

        def start() -> None:
            if call.cancelled and cancel:
                cancel()
            elif not call.closed:
                call.cancel = cancel
                self._open.add(call)

        self._inbox.put(start)

    def send(self, call: Call, reply: Emission) -> None:
        call.backlog.append(reply)
        self._inbox.put(lambda: self._send_next(call))

    def flush(self) -> None:
        """Wait until all that was given to `send` has gone out, or to a lane if it is large."""
        done = threading.Event()
        self._inbox.put(done.set)
        done.wait()

    def cancel_named(self, name: str) -> None:
        if name:
            self._inbox.put(lambda: self._cancel(lambda call: call.name == name))

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()
        self._lanes.close()

    def _run(self) -> None:
        polled = time.monotonic()
        while True:
            try:
                with suppress(Empty):
                    action = self._inbox.get(timeout=_POLL_SECONDS if self._open else None)
                    if action is None:
                        return
                    action()
                if time.monotonic() - polled >= _POLL_SECONDS:
                    self._cancel(lambda call: call.sender.is_cancelled())
                    polled = time.monotonic()
            except Exception as error:  # if this thread died, every request would hang
                log.error("a response was lost: %s", describe_crash(error))

    def _cancel(self, chosen: Callable[[Call], bool]) -> None:
        for call in list(filter(chosen, self._open)):
            self._cancel_one(call)

    def _cancel_one(self, call: Call) -> None:
        self._open.discard(call)
        call.cancelled = True
        if call.cancel:
            call.cancel()

    def _send_next(self, call: Call) -> None:
        """Under a backlog, a stream's waiting updates are merged, so that other calls go on."""
        if not call.backlog or call.rendering:
            return
        reply = call.next_reply(merge=self._inbox.qsize() > _MAX_WAITING)
        # A pull's update keeps its place: if it fails, that must be known before the stream ends.
        if isinstance(reply, Update) and not call.chunk_of and (size := reply.size()) > LARGE:
            rendered = self._lanes.submit(partial(call.render, reply), size)
            call.rendering = True
            rendered.add_done_callback(
                lambda _: self._inbox.put(partial(self._send_rendered, call, reply, rendered))
            )
        else:
            self._send(call, reply)

    def _send_rendered(self, call: Call, reply: Emission, rendered: Future[Content]) -> None:
        call.rendering = False
        self._send(call, reply, rendered)
        for _ in range(len(call.backlog)):  # these missed their turns meanwhile
            self._inbox.put(partial(self._send_next, call))

    def _send(self, call: Call, reply: Emission, rendered: Future[Content] | None = None) -> None:
        if call.closed:
            return
        try:
            content = rendered.result() if rendered else call.render(reply)
            response = _response(content, call.forwarded)
        except Exception as error:
            reply = self._give_up(call, error)
            response = _response(call.render(reply), call.forwarded)
        if isinstance(reply, RequestError):
            self._send_last(call, response, reply.outcome)
        elif reply is not None and (reply.final or call.chunk_of):
            self._send_last(call, response, "success")
        elif response is not None:
            try:
                call.sender.send(response)
            except Exception as error:  # the stream must not go on without this update
                self._send(call, self._give_up(call, error))

    def _give_up(self, call: Call, error: Exception) -> RequestError:
        """Stop the work for a call whose reply cannot be sent, and return its ending."""
        ending = as_request_error(error)
        for stream in [each for each in self._open if each.name == call.chunk_of]:
            self._cancel_one(stream)
            self._send(stream, ending)
        self._cancel_one(call)
        return ending

    def _send_last(self, call: Call, response: Any, outcome: str) -> None:
        sender, call.closed = call.sender, True
        call.sender = call.cancel = None  # the job refers back to this call
        self._open.discard(call)
        try:
            sender.send(response, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        except Exception as error:
            log.error("a final response was lost: %s", describe_crash(error))
            outcome = "error"
        if self._stats and call.counted:
            self._stats.count(outcome)
            if outcome == "success":
                self._stats.observe("request", time.monotonic() - call.arrival)


def _response(content: Content, forwarded: bool) -> Any:
    if content is None:
        return None
    if isinstance(content, RequestError):
        message = str(content).encode(errors="backslashreplace").decode()
        code = getattr(pb_utils.TritonError, content.code)
        return pb_utils.InferenceResponse(error=pb_utils.TritonError(message, code))
    return pb_utils.InferenceResponse(to_tensors(content, forwarded))
