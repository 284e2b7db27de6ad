"""Stops a request by the id that its client chose, as TensorRT-LLM's clients do.

Triton does not say who sent a request, and two clients can choose the same id. So a stop first
asks every instance which calls have the id, and cancels only if there is exactly one.
"""

import json
import secrets
import threading
from weakref import WeakKeyDictionary

from ..api.errors import RequestError, brief
from .peers import ANSWER_SECONDS, Peers
from .responder import Call


class RequestIds:
    def __init__(self, peers: Peers, version: str) -> None:
        self._peers = peers
        self._version = version  # the peers are of every version, and a stop is for one
        self._lock = threading.Lock()
        self._ids: WeakKeyDictionary[Call, str] = WeakKeyDictionary()
        peers.handlers["find"] = self._find_for_peer

    def add(self, call: Call, request_id: str) -> None:
        """Give the call a name that no other has, by which a stop can cancel it."""
        call.name = f"id {secrets.token_hex(16)}"
        with self._lock:
            self._ids[call] = request_id

    def target_of(self, stop: Call) -> str:
        """The name of the call that is to be stopped, or "" if it has ended. Waits for peers."""
        with self._lock:
            request_id = self._ids.get(stop)
        if request_id is None:
            raise RequestError("stop", "needs the id of the request that it is to stop")
        names = self._find(request_id, stop.arrival)
        question = json.dumps([self._version, request_id, stop.arrival]).encode()
        try:
            for pid in self._peers.pids:
                names += json.loads(self._peers.ask(pid, "find", question) or "[]")
        except TimeoutError:
            problem = f"an instance did not answer within {ANSWER_SECONDS:g} seconds"
            raise RequestError("stop", f"{problem}; nothing was stopped", "UNAVAILABLE") from None
        if len(names) > 1:
            raise RequestError(
                "stop",
                f"{len(names)} running requests have the id {brief(request_id)}, so none was "
                "stopped; give each request an id of its own, or cancel its gRPC call",
            )
        return names[0] if names else ""

    def _find(self, request_id: str, before: float) -> list[str]:
        """A client may use the id again right after its stop, so later calls do not count."""
        with self._lock:
            calls = [call for call, its_id in self._ids.items() if its_id == request_id]
        return [call.name for call in calls if call.arrival < before and _is_running(call)]

    def _find_for_peer(self, question: bytes) -> bytes:
        version, request_id, before = json.loads(question)  # processes share the monotonic clock
        names = self._find(request_id, before) if version == self._version else []
        return json.dumps(names).encode()


def _is_running(call: Call) -> bool:
    is_stop = not call.counted
    return not (is_stop or call.closed or call.cancelled)
