"""Exports Stats on Triton's Prometheus port."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import triton_python_backend_utils as pb_utils

from ..errors import OUTCOMES, describe_crash
from .stats import Stats

log = logging.getLogger("triton_lm")

HISTOGRAMS = {
    "first_token": "Seconds from a request's arrival to a sequence's first token",
    "inter_token": "Seconds between a sequence's tokens",
    "request": "Seconds from a successful request's arrival to its last token",
}
COUNTERS = {
    "prompt_tokens": "Prompt tokens accepted",
    "generated_tokens": "Tokens generated",
    "prefix_hit_tokens": "Tokens found in the prefix cache",
    "preemptions": "Sequences that lost their pages and were computed again",
    "draft_tokens": "Tokens drafted",
    "accepted_draft_tokens": "Drafted tokens that proved right",
}
GAUGES = {
    "requests_running": "Sequences in the batch",
    "requests_waiting": "Sequences in the queue",
    "kv_cache_usage": "Share of the KV cache's pages in use, from 0 to 1",
}
_EXPORT_SECONDS = 0.25
_BUCKETS = [0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 60, 180, 600]


class Metrics:
    """Each update is a round trip to the server, so `export` runs on a timer and sends changes."""

    def __init__(self, stats: Stats, model: str, version: str) -> None:
        self._stats = stats
        self._sent: dict[str, float] = {}
        self._metrics: dict[str, Any] = {}  # declared first: a metric must go before its family
        self._families: list[Any] = []
        labels, kinds = {"model": model, "version": version}, pb_utils.MetricFamily

        def family(name: str, description: str, kind: Any) -> Any:
            self._families.append(
                kinds(name=f"triton_lm_{name}", description=description, kind=kind)
            )
            return self._families[-1]

        for name, text in HISTOGRAMS.items():
            histogram = family(f"{name}_seconds", text, kinds.HISTOGRAM)
            self._metrics[name] = histogram.Metric(labels=labels, buckets=_BUCKETS)
        for name, text in COUNTERS.items():
            self._metrics[name] = family(f"{name}_total", text, kinds.COUNTER).Metric(labels=labels)
        for name, text in GAUGES.items():
            self._metrics[name] = family(name, text, kinds.GAUGE).Metric(labels=labels)
        requests = family("requests_total", "Requests that have ended, by outcome", kinds.COUNTER)
        for outcome in OUTCOMES:
            self._metrics[outcome] = requests.Metric(labels={**labels, "outcome": outcome})

    def export(self) -> None:
        stats = self._stats
        for name, value in stats.values.copy().items():
            if change := value - self._sent.get(name, 0):
                self._sent[name] = value
                if name in GAUGES:
                    self._metrics[name].set(value)
                else:
                    self._metrics[name].increment(change)
        for _ in range(len(stats.observations)):
            name, seconds = stats.observations.popleft()
            self._metrics[name].observe(seconds)

    def close(self) -> None:
        self._metrics.clear()
        self._families.clear()


@contextmanager
def exporting(stats: Stats, model: str, version: str) -> Iterator[None]:
    try:
        metrics = Metrics(stats, model, version)
    except pb_utils.TritonModelException as error:
        log.warning("serving without metrics: %s", error)
        metrics = None
    done = threading.Event()

    def export() -> None:
        while metrics and not done.wait(_EXPORT_SECONDS):
            try:
                metrics.export()
            except Exception as error:
                log.error("metrics could not be exported: %s", describe_crash(error))

    thread = threading.Thread(target=export, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        if metrics:
            metrics.close()
