"""Speaks for all of a model's instances together, whichever one Triton asks."""

from collections.abc import Callable
from typing import Any

from ..api.errors import unavailable
from ..frontend.stats import GAUGES
from .peers import Peer, Peers

Status = dict[str, Any]  # "failure", which is "" if there is none, and an engine's stats


class Instances:
    def __init__(self, peers: Peers, config: dict[str, Any], status: Callable[[], Status]) -> None:
        self._peers = peers
        self._status = status
        groups = config["instance_group"]
        self._num_configured = sum(group["count"] * max(1, len(group["gpus"])) for group in groups)
        peers.questions["status"] = status

    @property
    def is_alone(self) -> bool:
        return not self._peers.instances()

    async def check(self) -> None:
        """Raise RequestError unless every instance of this version can serve."""
        await self.statuses()

    async def statuses(self) -> tuple[list[Status], list[Status]]:
        """Those of all instances, and of those that take new requests. Raises as `check` does."""
        statuses = await self._statuses()
        if self._has_lost_one():
            raise unavailable(
                "an instance's process has died; was it out of memory? Restart Triton"
            )
        current = _current(statuses)
        for peer, status in current.items():
            if status["failure"]:
                where = f"instance {peer.instance}: " if len(current) > 1 else ""
                raise unavailable(where + status["failure"])
        return list(statuses.values()), list(current.values())

    async def gauges(self, is_last: bool) -> dict[str, float]:
        """The gauges' values if this instance is the one to set them: the one that loaded last."""
        if is_last:  # first, so that of two that end together one finds itself alone
            del self._peers.questions["status"]
        statuses = await self._statuses()
        if is_last:
            return dict.fromkeys(GAUGES, 0) if len(statuses) == 1 else {}
        if any(peer.loaded_at > self._peers.me.loaded_at for peer in statuses):
            return {}
        current = _current(statuses)

        def total(name: str, among: dict[Peer, Status]) -> float:
            return float(sum(status[name] for status in among.values()))

        return {
            "requests_running": total("requests_running", statuses),
            "requests_waiting": total("requests_waiting", statuses),
            "kv_cache_usage": total("kv_cache_usage", current) / len(current),
            "fallbacks": total("fallbacks", current),
        }

    async def _statuses(self) -> dict[Peer, Status]:
        others = await self._peers.ask_all(self._peers.instances(), "status")
        return {self._peers.me: self._status(), **others}

    def _has_lost_one(self) -> bool:
        """Triton sends no request before all have loaded, so one that never greeted is dead too."""
        peers = self._peers
        siblings = [peer for peer in peers.known.values() if peer.load == peers.me.load]
        has_died = any(peer.pid in peers.gone and not peer.is_leaving for peer in siblings)
        return has_died or 1 + len(siblings) < self._num_configured


def _current(statuses: dict[Peer, Status]) -> dict[Peer, Status]:
    """Without the instances that a reload has replaced, and that only finish their requests."""
    oldest_first = sorted(statuses, key=lambda peer: peer.loaded_at)
    newest = {peer.instance: peer for peer in oldest_first}
    return {peer: statuses[peer] for peer in newest.values()}
