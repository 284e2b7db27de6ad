"""The numbers behind the metrics. Exporting them is slow, so that is done later, on a timer."""

from bisect import bisect_left
from collections import Counter, deque

from ..api.loras import LoraUse
from ..executor.interface import ExecutorInfo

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
BUCKETS = [0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 60, 180, 600]


class Histogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(BUCKETS) + 1)  # the last is for what exceeds every bound
        self.sum = 0.0

    def observe(self, seconds: float, count: int) -> None:
        self.counts[bisect_left(BUCKETS, seconds)] += count
        self.sum += seconds * count


class Stats:
    def __init__(self) -> None:
        self.values: dict[str, float] = dict.fromkeys([*COUNTERS, *GAUGES], 0)
        self.outcomes: Counter[str] = Counter()
        self.precision = ""
        self.loras = LoraUse()
        self.inter_token = Histogram()
        # These come once for each sequence or request, and are kept until they are exported.
        self.latencies: dict[str, deque[float]] = {"first_token": deque(), "request": deque()}

    def note_load(self, info: ExecutorInfo) -> None:
        """The engine's reports keep the context and the blocks up to date, as a cache resizes."""
        self.precision = info.precision
        self.values["fallbacks"] = len(info.fallbacks)
        self.values["context"] = info.context
        self.values["kv_cache_blocks"] = info.cache.num_blocks

    def keep_no_latencies(self) -> None:
        """For when nothing exports them."""
        self.latencies = {name: deque(maxlen=0) for name in self.latencies}

    def end_request(self, outcome: str, seconds: float) -> None:
        self.outcomes[outcome] += 1
        if outcome == "success":
            self.latencies["request"].append(seconds)
