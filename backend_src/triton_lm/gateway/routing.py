"""The metrics by which the endpoint picker of Kubernetes' inference gateways chooses a replica.

deploy/inference-gateway/ tells the picker their names. It reads only one series of each, so
they are of all this replica's engines together. They are made anew for each scrape, and are in
neither /metrics nor Triton's metrics, where each set of LoRA names would leave a series behind.
"""

import asyncio
import os
import time

from fastapi import Request as Http
from fastapi.responses import Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, Gauge, generate_latest

from ..api.errors import SetupError, brief
from ..contracts.status import EngineStatus
from .catalog import Served, served_models

PATH = "/metrics/routing"
OPEN_VARIABLE = "TRITON_LM_OPEN_ROUTING_METRICS"

# The picker takes a smaller block for one of this size, without lowering the number of blocks.
_BLOCK_TOKENS = 64


def is_open() -> bool:
    """Whether the route asks for no key. The picker cannot send one."""
    value = os.environ.get(OPEN_VARIABLE, "false")
    if value not in ("true", "false"):
        raise SetupError(f"{OPEN_VARIABLE} must be true or false, got {brief(value)}")
    return value == "true"


async def routing_metrics(http: Http) -> Response:
    """An engine that cannot serve fails the scrape, since its empty queue would draw requests."""
    catalog = http.app.state.catalog
    models = await served_models(catalog, fresh=False)
    names = catalog.engine_names
    statuses = await asyncio.gather(*map(http.app.state.engines.status, names))
    text = render(dict(zip(names, statuses, strict=True)), models)
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


def render(engines: dict[str, EngineStatus], models: list[Served]) -> bytes:
    registry = CollectorRegistry()

    def add(name: str, description: str, value: float, **labels: str) -> None:
        gauge = Gauge(f"triton_lm_routing_{name}", description, list(labels), registry=registry)
        (gauge.labels(**labels) if labels else gauge).set(value)

    statuses = engines.values()
    add("waiting", "Sequences in the queues", sum(one.num_waiting for one in statuses))
    add("running", "Sequences in the batches", sum(one.num_running for one in statuses))
    usage = max((one.cache_usage for one in statuses), default=0)
    add("cache_usage", "Share of the fullest KV cache that is in use, from 0 to 1", usage)
    add(
        "cache_info",
        "What the prefix caches can hold",
        1,
        block_size=str(_BLOCK_TOKENS),
        num_gpu_blocks=str(sum(one.prefix_tokens for one in statuses) // _BLOCK_TOKENS),
    )
    # The picker looks for a request's `model` in these lists, so they have the gateway's names.
    loras = [(model, engines[model.engine].loras) for model in models if model.lora]
    add(
        "lora_info",
        "The LoRAs in use. The value is the time, of which the picker takes the latest",
        time.time(),
        max_lora=str(sum(one.loras.slots for one in statuses)),
        running_lora_adapters=",".join(m.name for m, use in loras if m.lora in use.running),
        waiting_lora_adapters=",".join(m.name for m, use in loras if m.lora in use.waiting),
    )
    return generate_latest(registry)
