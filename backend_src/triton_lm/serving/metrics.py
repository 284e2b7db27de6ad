"""Exports Stats on Triton's Prometheus port.

All stubs of one model version write to the same series, so totals run on across instances and
reloads. Triton counts a series' users for each stub apart: when one stub deletes its Metric, the
series is freed, and another stub's next update crashes the server. So we never delete a Metric.
"""

import ctypes
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import triton_python_backend_utils as pb_utils

from ..api.errors import OUTCOMES, describe_crash
from .instances import Instances
from .peers import Peers
from .stats import COUNTERS, GAUGES, HISTOGRAMS, Stats

log = logging.getLogger("triton_lm")

_EXPORT_SECONDS = 0.25
_BUCKETS = [0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 60, 180, 600]


class Metrics:
    """Each update is a round trip to the server, so `export` runs on a timer and sends changes."""

    def __init__(self, stats: Stats, instances: Instances, labels: dict[str, str]) -> None:
        self._stats, self._instances = stats, instances
        self._counted: dict[str, float] = {}
        self._gauges: dict[str, float] = {}
        self._metrics: dict[str, Any] = {}
        kinds = pb_utils.MetricFamily

        def family(name: str, description: str, kind: Any) -> Any:
            made = kinds(name=f"triton_lm_{name}", description=description, kind=kind)
            # A family owns its Metrics. This keeps it even from the interpreter's shutdown.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(made))
            return made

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

    def export(self, last: bool = False) -> None:
        stats = self._stats
        for name, value in stats.values.copy().items():
            if name not in GAUGES and (change := value - self._counted.get(name, 0)):
                self._counted[name] = value
                self._metrics[name].increment(change)
        for _ in range(len(stats.observations)):
            name, seconds = stats.observations.popleft()
            self._metrics[name].observe(seconds)
        with suppress(TimeoutError):  # health checks report an instance that does not answer
            gauges = self._instances.gauges(leaving=last)
            for name, value in gauges.items():
                # The instance that set the gauges before may have had the last word, so a value
                # is left out only while no other instance runs.
                if self._instances.shared or value != self._gauges.get(name):
                    self._metrics[name].set(value)
            self._gauges = {} if self._instances.shared else gauges


@contextmanager
def exporting(
    stats: Stats, instances: Instances, peers: Peers, labels: dict[str, str]
) -> Iterator[None]:
    done = threading.Event()

    def export() -> None:
        # A stub of release 0.1 deletes the series as it ends. Until then, `stats` keeps our counts.
        while peers.strangers():
            started.set()
            if done.wait(_EXPORT_SECONDS):
                return
        try:
            metrics = Metrics(stats, instances, labels)
        except pb_utils.TritonModelException as error:
            log.warning("serving without metrics: %s", error)
            return
        while True:
            last = done.is_set()
            try:
                metrics.export(last)
            except Exception as error:
                log.error("metrics could not be exported: %s", describe_crash(error))
            started.set()
            if last:
                return
            done.wait(_EXPORT_SECONDS)

    started, thread = threading.Event(), threading.Thread(target=export, daemon=True)
    thread.start()
    while thread.is_alive() and not started.wait(0.01):  # a model that is ready has its series
        pass
    try:
        yield
    finally:
        done.set()
        thread.join()
