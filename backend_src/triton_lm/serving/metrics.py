"""Exports Stats on Triton's Prometheus port.

All stubs of one model version write to the same series, so totals run on across instances and
reloads. Triton counts a series' users for each stub apart: when one stub deletes its Metric, the
series is freed, and another stub's next update crashes the server. So we never delete a Metric.
"""

import asyncio
import ctypes
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from itertools import accumulate
from typing import Any

import triton_python_backend_utils as pb_utils

from ..api.errors import OUTCOMES, RequestError, describe_crash
from ..frontend.stats import BUCKETS, COUNTERS, GAUGES, HISTOGRAMS, Stats
from ..logs import log
from .instances import Instances

_EXPORT_SECONDS = 0.25


def _family(name: str, description: str, kind: str) -> Any:
    kind = getattr(pb_utils.MetricFamily, kind)
    family = pb_utils.MetricFamily(name=f"triton_lm_{name}", description=description, kind=kind)
    # A family owns its Metrics. This keeps it even from the interpreter's shutdown.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(family))
    return family


class _Total:
    """A series to which this stub adds what it has counted since the last time."""

    def __init__(self, family: Any, labels: dict[str, str]) -> None:
        self._metric = family.Metric(labels=labels)
        self._exported = 0.0

    def raise_to(self, value: float) -> None:
        if value > self._exported:
            self._metric.increment(value - self._exported)
            self._exported = value


class Metrics:
    """Each update is a round trip to the server, so `export` runs on a timer and sends changes."""

    def __init__(self, stats: Stats, instances: Instances, labels: dict[str, str]) -> None:
        self._stats = stats
        self._instances = instances
        self._last_gauges: dict[str, float] = {}
        self._gauges = {
            name: _family(name, text, "GAUGE").Metric(labels=labels)
            for name, text in GAUGES.items()
        }
        self._counters = {
            name: _Total(_family(f"{name}_total", text, "COUNTER"), labels)
            for name, text in COUNTERS.items()
        }
        self._histograms = {
            name: _family(f"{name}_seconds", HISTOGRAMS[name], "HISTOGRAM").Metric(
                labels=labels, buckets=BUCKETS
            )
            for name in stats.latencies
        }
        # Triton's histograms take one value for each round trip, which is too slow for every
        # token. So this one's series are written directly. As gauges, they keep their names.
        bucket, total, count = (
            _family(f"inter_token_seconds_{part}", HISTOGRAMS["inter_token"], "GAUGE")
            for part in ("bucket", "sum", "count")
        )
        self._gap_buckets = [_Total(bucket, labels | {"le": str(le)}) for le in (*BUCKETS, "+Inf")]
        self._gap_sum = _Total(total, labels)
        self._gap_count = _Total(count, labels)
        requests = _family("requests_total", "Requests that have ended, by outcome", "COUNTER")
        self._outcomes = {name: _Total(requests, labels | {"outcome": name}) for name in OUTCOMES}

    async def export(self, is_last: bool = False) -> None:
        try:
            self._export_totals()
            with suppress(RequestError):  # health checks report an instance that does not answer
                await self._export_gauges(is_last)
        except Exception as error:
            log.error("metrics could not be exported: %s", describe_crash(error))

    def _export_totals(self) -> None:
        stats = self._stats
        for name, counter in self._counters.items():
            counter.raise_to(stats.values[name])
        for name, latencies in stats.latencies.items():
            while latencies:
                self._histograms[name].observe(latencies.pop())
        cumulative = list(accumulate(stats.inter_token.counts))
        # The widest first, so that no scrape finds a bucket with more than the next.
        for bucket, count in zip(reversed(self._gap_buckets), reversed(cumulative), strict=True):
            bucket.raise_to(count)
        self._gap_count.raise_to(cumulative[-1])
        self._gap_sum.raise_to(stats.inter_token.sum)
        for name, count in stats.outcomes.items():
            self._outcomes[name].raise_to(count)

    async def _export_gauges(self, is_last: bool) -> None:
        values = await self._instances.gauges(is_last)
        for name, value in values.items():
            if value != self._last_gauges.get(name):
                self._gauges[name].set(value)
        # Another instance may have the last word, so values are left out only while there is none.
        self._last_gauges = values if self._instances.is_alone else {}


@asynccontextmanager
async def exporting(
    stats: Stats, instances: Instances, labels: dict[str, str]
) -> AsyncIterator[None]:
    try:
        metrics = Metrics(stats, instances, labels)
    except pb_utils.TritonModelException as error:
        log.warning("serving without metrics: %s", error)
        stats.keep_no_latencies()
        yield
        return

    async def export_regularly() -> None:
        while True:
            await metrics.export()
            await asyncio.sleep(_EXPORT_SECONDS)

    timer = asyncio.create_task(export_regularly())
    try:
        yield
    finally:
        timer.cancel()
        await metrics.export(is_last=True)
