"""The gateway's own metrics. No label's value is a client's text."""

from fastapi.responses import Response
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from ...frontend.stats import BUCKETS
from .record import Record

_PREFIX = "triton_lm_gateway"
_MAX_MODELS = 256  # LoRAs come and go, and a series stays until the gateway ends


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._models: set[str] = set()
        self.in_flight = Gauge(
            f"{_PREFIX}_requests_in_flight", "Requests being answered", registry=self._registry
        )
        self._requests = self._counter("requests", "Requests that have ended", "route", "outcome")
        self._prompt = self._counter("prompt_tokens", "Tokens in prompts")
        self._cached = self._counter("cached_tokens", "Prompt tokens found in the prefix cache")
        self._generated = self._counter("generated_tokens", "Tokens generated")
        self._seconds = self._histogram("request", "Seconds to a successful request's end")
        self._first_token = self._histogram("first_token", "Seconds to a stream's first token")

    def add(self, record: Record, seconds: float) -> None:
        if len(self._models) < _MAX_MODELS:
            self._models.add(record.model)
        model = record.model if record.model in self._models else "other"
        self._requests.labels(record.user, model, record.route, record.outcome).inc()
        if record.outcome == "success":
            self._seconds.labels(model, record.route).observe(seconds)
        if record.first_token_seconds is not None:
            self._first_token.labels(model, record.route).observe(record.first_token_seconds)
        if record.model:
            self._prompt.labels(record.user, model).inc(record.prompt_tokens)
            self._cached.labels(record.user, model).inc(record.cached_tokens)
            self._generated.labels(record.user, model).inc(record.generated_tokens)

    def page(self) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        labels = ("user", "model", *labels)
        return Counter(f"{_PREFIX}_{name}", meaning, labels, registry=self._registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        name = f"{_PREFIX}_{name}_seconds"
        labels = ("model", "route")
        return Histogram(name, meaning, labels, buckets=BUCKETS, registry=self._registry)
