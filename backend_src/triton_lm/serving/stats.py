"""What the engine's thread notes for the metrics. Noting is cheap; exporting is not."""

from collections import defaultdict, deque
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..engine.loop import Engine


class Stats:
    """Each name has one writing thread."""

    def __init__(self) -> None:
        self.values: defaultdict[str, float] = defaultdict(float)  # totals and levels
        self.observations: deque[tuple[str, float]] = deque(maxlen=1 << 16)

    def count(self, name: str, amount: int = 1) -> None:
        self.values[name] += amount

    def observe(self, name: str, seconds: float) -> None:
        self.observations.append((name, seconds))

    def clear_gauges(self) -> None:
        self.values.update(requests_running=0, requests_waiting=0, kv_cache_usage=0)

    def read(self, engine: "Engine") -> None:
        scheduler = engine.scheduler
        self.values.update(
            requests_running=len(scheduler.running),
            requests_waiting=len(scheduler.waiting),
            kv_cache_usage=scheduler.pool.in_use / scheduler.pool.size,
            prefix_hit_tokens=scheduler.reused_tokens,
            preemptions=scheduler.preemptions,
            draft_tokens=engine.drafts["proposed"],
            accepted_draft_tokens=engine.drafts["accepted"],
        )
