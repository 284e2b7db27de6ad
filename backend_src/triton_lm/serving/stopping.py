"""Stops a call by its name, in whichever of the model's instances has it.

The gateway names its streams by secrets. TensorRT-LLM's clients use the ids that they chose, and
two of them can choose the same. So their stop first asks every instance how many calls have the
id, and cancels only if there is exactly one.
"""

import math

from ..api.errors import RequestError, brief, cancelled
from .calls import Call
from .peers import Peers


class Stopper:
    def __init__(self, peers: Peers) -> None:
        self.open_calls: dict[Call, None] = {}
        self._peers = peers
        peers.questions["count"] = lambda name, before: len(self._find(name, before))
        peers.questions["stop"] = self._stop_own

    async def stop(self, name: str) -> None:
        """In every version, since the newest may have got the stop of a call that is older."""
        self._stop_own(name, math.inf)
        await self._peers.ask_all(self._peers.of(self._peers.me.model), "stop", name, math.inf)

    async def stop_by_id(self, stop: Call) -> None:
        """A client may use the id again right after its stop, so later calls do not count."""
        if not stop.name:
            raise RequestError("stop", "needs the id of the request that it is to stop")
        target = stop.name, stop.arrival  # processes share the monotonic clock
        instances = self._peers.instances()
        counts = await self._peers.ask_all(instances, "count", *target)
        count = len(self._find(*target)) + sum(counts.values())
        if count > 1:
            raise RequestError(
                "stop",
                f"{count} running requests have the id {brief(stop.name)}, so none was stopped; "
                "give each request an id of its own, or cancel its gRPC call",
            )
        self._stop_own(*target)
        await self._peers.ask_all(instances, "stop", *target)

    def _find(self, name: str, before: float) -> list[Call]:
        return [
            call
            for call in self.open_calls
            if call.name == name and call.arrival < before
            if call.is_counted and not call.interruption
        ]

    def _stop_own(self, name: str, before: float) -> None:
        for call in self._find(name, before):
            call.interrupt(cancelled())
