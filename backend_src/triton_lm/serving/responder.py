"""The one thread that touches response senders.

Using a sender after its final response crashes the server, and each call on one can wait
milliseconds for the GIL. So they have a single owner, and it is not the engine's thread.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any

import triton_python_backend_utils as pb_utils

from ..contracts.base import Arrays
from ..contracts.relay import Reply
from ..errors import RequestError, describe_crash
from ..output import Update
from .source import Cancel
from .stats import Stats

log = logging.getLogger("triton_lm")

_POLL_SECONDS = 0.1
_MAX_WAITING = 256  # replies; beyond this, each call's waiting chunks are sent as one


@dataclass(eq=False)
class Call:
    """One Triton request, from `execute` to its final response."""

    sender: Any
    # The tensors to send, an error to send, or None to send nothing yet.
    render: Callable[[Reply], Arrays | RequestError | None]
    cancel: Cancel | None = None
    name: str = ""  # by which another request may cancel it
    counted: bool = True
    one_chunk: bool = False  # ends with its first Update, final or not
    closed: bool = False
    backlog: deque[Reply] = field(default_factory=deque)

    def next_reply(self, merge: bool) -> Reply:
        backlog = self.backlog
        reply = backlog.popleft()
        while merge and backlog and isinstance(reply, Update) and not reply.final:
            if not isinstance(later := backlog[0], Update):
                break
            reply = later.after(reply)
            backlog.popleft()
        return reply


class Responder:
    def __init__(self, stats: Stats) -> None:
        self._stats = stats
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._open: set[Call] = set()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def watch(self, call: Call) -> None:
        """Look out for the call's cancellation until it ends."""
        self._inbox.put(lambda: None if call.closed else self._open.add(call))

    def send(self, call: Call, reply: Reply) -> None:
        call.backlog.append(reply)
        self._inbox.put(lambda: self._send_next(call))

    def flush(self) -> None:
        """Wait until all that was given to `send` has gone out."""
        done = threading.Event()
        self._inbox.put(done.set)
        done.wait()

    def cancel_named(self, name: str) -> None:
        if name:
            self._inbox.put(lambda: self._cancel(lambda call: call.name == name))

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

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
            self._open.discard(call)
            if call.cancel:
                call.cancel()

    def _send_next(self, call: Call) -> None:
        """Many streams can outrun this thread. Unmerged, their chunks would delay all others."""
        if call.backlog:
            self._send(call, call.next_reply(merge=self._inbox.qsize() > _MAX_WAITING))

    def _send(self, call: Call, reply: Reply) -> None:
        if call.closed:
            return
        try:
            content = call.render(reply)
            response = None if content is None else _response(content)
        except Exception as error:
            log.error("a response could not be encoded: %s", describe_crash(error))
            self._cancel(lambda other: other is call)
            reply = RequestError("", "the response could not be encoded", "INTERNAL")
            response = _response(reply)
        flags = 0
        if isinstance(reply, RequestError) or (
            reply is not None and (reply.final or call.one_chunk)
        ):
            call.closed, flags = True, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
            self._open.discard(call)
            if call.counted:
                self._stats.count(reply.outcome if isinstance(reply, RequestError) else "success")
        sender = call.sender
        if call.closed:
            call.sender = call.cancel = None  # the job refers back to this call
        if response is not None or flags:
            sender.send(response, flags=flags)


def _response(content: Arrays | RequestError) -> Any:
    if isinstance(content, RequestError):
        message = str(content).encode(errors="backslashreplace").decode()
        code = getattr(pb_utils.TritonError, content.code)
        return pb_utils.InferenceResponse(error=pb_utils.TritonError(message, code))
    return pb_utils.InferenceResponse([pb_utils.Tensor(n, array) for n, array in content.items()])
