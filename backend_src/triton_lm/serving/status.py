"""Sums up a model's instances for the gateway's model cards and routing metrics."""

from pathlib import PurePosixPath

from ..api.loras import LoraUse
from ..api.settings import Settings
from ..checkpoint.files import is_folder
from ..contracts.base import Arrays
from ..contracts.status import EngineStatus, Origin, pack_status
from ..frontend.stats import Stats
from ..kernels.blocks import BLOCK_SIZE
from .instances import Instances


async def engine_status(settings: Settings, stats: Stats, instances: Instances) -> Arrays:
    """Raises RequestError unless every instance can serve."""
    every, current = await instances.statuses()
    uses = [LoraUse(*one["loras"]) for one in current]
    adapters = {lora.name: _origin(lora.source, lora.revision) for lora in settings.lora}
    if settings.adapter:
        adapters[""] = _origin(settings.adapter, settings.adapter_revision)
    has_cache = settings.task == "generate"
    usage = sum(one["kv_cache_usage"] for one in current) / len(current)
    num_blocks = sum(one["kv_cache_blocks"] for one in current)
    status = EngineStatus(
        checkpoint=_origin(settings.checkpoint, settings.revision),
        adapters=adapters,
        precision=stats.precision,
        context=min(one["context"] for one in current),
        num_running=sum(one["requests_running"] for one in every),
        num_waiting=sum(one["requests_waiting"] for one in every),
        cache_usage=usage if has_cache else 0,
        prefix_tokens=num_blocks * BLOCK_SIZE if has_cache and settings.prefix_cache else 0,
        loras=LoraUse(
            running=tuple(sorted({name for use in uses for name in use.running})),
            waiting=tuple(sorted({name for use in uses for name in use.waiting})),
            slots=min(use.slots for use in uses),  # any instance may get any LoRA's request
        ),
    )
    return pack_status(status)


def _origin(source: str, revision: str) -> Origin:
    """Clients see it, and must not learn how the server's disk is laid out."""
    return Origin(PurePosixPath(source).name if is_folder(source) else source, revision)
