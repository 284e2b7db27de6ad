"""The health and the gauges of a model's engines together: one for each of its instances."""

import json
import time
from dataclasses import asdict, dataclass, replace

from ..api.errors import RequestError
from .peers import ANSWER_SECONDS, Peers
from .source import Source
from .stats import GAUGES, Stats


@dataclass(frozen=True)
class _Status:
    version: str
    instance: str
    loaded_at: float  # on the monotonic clock, which processes share
    failure: str
    gauges: dict[str, float]


class Instances:
    def __init__(self, peers: Peers, engine: Source, stats: Stats, args: dict[str, str]) -> None:
        self._peers, self._engine, self._stats = peers, engine, stats
        instance = f"{args['model_instance_name']} on device {args['model_instance_device_id']}"
        self._identity = _Status(args["model_version"], instance, time.monotonic(), "", {})
        peers.handlers["status"] = lambda _: json.dumps(asdict(self._own())).encode()

    @property
    def shared(self) -> bool:
        return bool(self._peers.pids)

    def check(self) -> None:
        """Raise RequestError unless every instance of this version can serve."""
        try:
            statuses = _current([self._own(), *self._others()])
        except TimeoutError:
            problem = f"an instance did not answer within {ANSWER_SECONDS:g} seconds"
            raise RequestError("", problem, "UNAVAILABLE") from None
        for status in statuses:
            if status.failure:
                where = f"instance {status.instance}: " if len(statuses) > 1 else ""
                raise RequestError("", where + status.failure, "UNAVAILABLE")

    def gauges(self, leaving: bool = False) -> dict[str, float]:
        """The gauges' values if this instance is the one to set them: the one that loaded last."""
        if leaving:  # first, so that of two that leave together one finds itself the last
            del self._peers.handlers["status"]
        others = self._others()
        if leaving and not others:
            return dict.fromkeys(GAUGES, 0)
        if leaving or any(other.loaded_at > self._identity.loaded_at for other in others):
            return {}
        everyone = [self._own(), *others]
        current = _current(everyone)

        def total(name: str, statuses: list[_Status]) -> float:
            return sum(status.gauges.get(name, 0) for status in statuses)

        return {
            "requests_running": total("requests_running", everyone),
            "requests_waiting": total("requests_waiting", everyone),
            "kv_cache_usage": total("kv_cache_usage", current) / len(current),
            "fallbacks": total("fallbacks", current),
        }

    def _own(self) -> _Status:
        failure = ""
        try:
            self._engine.check()
        except RequestError as error:
            failure = str(error)
        gauges = {name: self._stats.values.get(name, 0) for name in GAUGES}
        return replace(self._identity, failure=failure, gauges=gauges)

    def _others(self) -> list[_Status]:
        answers = filter(None, (self._peers.ask(pid, "status") for pid in self._peers.pids))
        statuses = (_Status(**json.loads(answer)) for answer in answers)
        return [status for status in statuses if status.version == self._identity.version]


def _current(statuses: list[_Status]) -> list[_Status]:
    """Without the instances that a reload has replaced, and that only finish their requests."""
    oldest_first = sorted(statuses, key=lambda status: status.loaded_at)
    return list({status.instance: status for status in oldest_first}.values())
