"""The numbers behind the metrics. Exporting them is slow, so another thread does that later."""

from collections import defaultdict, deque
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..engine.loop import Engine

HISTOGRAMS = {
    "first_token": "Seconds from a request's arrival to a sequence's first token",
    "inter_token": "Seconds between a sequence's tokens",
    "request": "Seconds from a successful request's arrival to its last token",
}
COUNTERS = {
    "prompt_tokens": "Prompt tokens accepted",
    "generated_tokens": "Tokens generated",
    "prefix_hit_tokens": "Tokens found in the prefix cache",
    "preemptions": "Sequences that lost their blocks and were computed again",
    "draft_tokens": "Tokens drafted",
    "accepted_draft_tokens": "Drafted tokens that proved right",
}
GAUGES = {
    "requests_running": "Sequences in the batch",
    "requests_waiting": "Sequences in the queue",
    "kv_cache_usage": "Share of the KV cache's blocks in use, from 0 to 1",
    "fallbacks": "Fast paths that failed their check at load",
}


class Stats:
    """It needs no lock, because only one thread writes to each name."""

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
            kv_cache_usage=scheduler.blocks.in_use / scheduler.blocks.size,
            fallbacks=len(engine.executor.info.fallbacks),
            prefix_hit_tokens=scheduler.blocks.reused_tokens,
            preemptions=scheduler.preemptions,
            draft_tokens=engine.speculation.proposed,
            accepted_draft_tokens=engine.speculation.accepted,
        )
