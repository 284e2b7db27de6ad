"""Where the weights go, and how much is left for the cache."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..errors import SetupError
from ..scheduling.scheduler import MAX_SCORED
from ..scheduling.sequence import PAGE_SIZE, pages_for
from ..settings import Device, Settings, format_size, parse_device_map, parse_max_memory, parse_size
from .linear import is_linear
from .machine import free_memory, host_memory
from .precision import Precision

_WORKING_MEMORY = 1 << 30  # kept from the weights on each GPU, for activations and graphs
_SAMPLER_COPIES = 8  # of the fp32 logits that sampling may hold at once, sort buffers included
_CACHE_SHARE = 0.1  # of each GPU, kept from the weights when no cache size is given
_CPU_CACHE = 4 << 30  # the OS backs it lazily, so several models may each count on the same memory


def gpus_for(settings: Settings) -> list[int]:
    """The GPUs that these settings allow."""
    present = range(torch.cuda.device_count())
    device_map = parse_device_map(settings.device_map)
    if isinstance(device_map, str) and not settings.max_memory:
        return list(present)
    named = (
        parse_max_memory(settings.max_memory)
        if isinstance(device_map, str)
        else device_map.values()
    )
    gpus = sorted({device for device in named if isinstance(device, int)})
    if gpus and gpus[-1] not in present:
        raise SetupError(
            f"the settings name GPU {gpus[-1]} and this machine has {len(present)}; "
            "change --device-map or --max-memory"
        )
    return gpus


def weight_bytes(skeleton: Any, precision: Precision) -> int:
    head = skeleton.get_output_embeddings()
    linear = {id(m.weight) for m in skeleton.modules() if is_linear(m) and m is not head}
    return int(
        sum(
            each.numel()
            * (precision.linear_bytes if id(each) in linear else precision.dtype.itemsize)
            for each in skeleton.parameters()
        )
    )


def most_logit_rows(settings: Settings) -> int:
    rows = settings.max_sequences + MAX_SCORED
    return min(rows, settings.max_batch_tokens or rows)


def sampler_bytes(settings: Settings, vocab_size: int) -> int:
    return most_logit_rows(settings) * vocab_size * 4 * _SAMPLER_COPIES


def weight_budgets(
    settings: Settings, free: Mapping[Device, int], vocab_size: int
) -> dict[Device, int]:
    """What the weights may take on each device, leaving room for the cache."""
    gpus = [device for device in free if device != "cpu"]
    cache = parse_size(settings.kv_cache_memory) if settings.kv_cache_memory else 0
    limits = parse_max_memory(settings.max_memory) if settings.max_memory else {}
    budgets = {}
    for device, size in free.items():
        kept = 0 if device == "cpu" else _WORKING_MEMORY
        if device in gpus[:1]:
            kept += sampler_bytes(settings, vocab_size)
        if device != "cpu" or not gpus:
            kept += cache // max(1, len(gpus)) or int(size * _CACHE_SHARE)
        budgets[device] = min(max(0, size - kept), limits.get(device, size))
    return budgets


def place(settings: Settings, precision: Precision, size: int, vocab_size: int) -> dict[str, Any]:
    """The placement arguments of from_pretrained, for weights of `size` bytes."""
    device_map = parse_device_map(settings.device_map)
    if isinstance(device_map, dict) and (len(device_map) > 1 or "disk" in device_map.values()):
        if "disk" in device_map.values() and not settings.offload_folder:
            raise SetupError("the device map puts weights on disk; add --offload-folder")
        return {"device_map": device_map}
    free: dict[Device, int] = {i: free_memory(torch.device("cuda", i)) for i in gpus_for(settings)}
    splits = isinstance(device_map, str) and precision.name != "int8-weights"
    # Quantized weights cannot be offloaded, from a GPU or to disk.
    offloads = splits and not (precision.bitsandbytes or precision.prequantized)
    if offloads or not free:
        free["cpu"] = host_memory()
    budgets = weight_budgets(settings, free, vocab_size)
    first = next(iter(budgets))
    if size <= budgets[first] and (not splits or len(budgets.keys() - {"cpu"}) <= 1):
        return {"device_map": {"": first}}
    room = sum(budgets.values()) if splits else budgets[first]
    if size > room and not (offloads and settings.offload_folder):
        disk = "--offload-folder" if offloads else "--offload-folder with an unquantized precision"
        raise SetupError(
            f"the weights need {format_size(size)} in {precision.name} and {format_size(room)} is "
            f"available, {format_size(size - room)} too little; try a smaller --precision, a "
            f"larger --max-memory, a smaller --kv-cache-memory, or {disk}"
        )
    return {"device_map": device_map, "max_memory": budgets}


def devices_of(model: nn.Module) -> list[Device]:
    """Where the weights are. Offloaded parameters say "meta", so the map is asked first."""
    places = getattr(model, "hf_device_map", None) or {"": next(model.parameters()).device}
    devices = (
        p if isinstance(p, int | str) else p.index if p.type == "cuda" else p.type
        for p in places.values()
    )
    return list(dict.fromkeys(devices))


def count_pages(
    settings: Settings,
    page_bytes: Mapping[torch.device, int],
    free: Mapping[torch.device, int],
    context: int,
) -> int:
    """The pool's size. A page spans all layers, so the tightest device decides."""
    whole = sum(page_bytes.values())
    if settings.kv_cache_memory:
        pages = parse_size(settings.kv_cache_memory) // whole
        for device, size in page_bytes.items():
            if (excess := pages * size - free[device]) > 0:
                raise SetupError(
                    f"the KV cache is {format_size(excess)} too large for {device}; "
                    "lower --kv-cache-memory"
                )
    else:
        pages = settings.max_sequences * pages_for(context)
        for device, size in page_bytes.items():
            if device.type == "cpu":
                room = min(free[device] / 2, max(_CPU_CACHE, size * pages_for(context)))
            else:
                room = free[device] * 0.9
            pages = min(pages, int(room // size))
    if pages < 1:
        raise SetupError(
            f"no room for the KV cache, which needs {format_size(whole)} for {PAGE_SIZE} tokens; "
            "raise --kv-cache-memory, or lower --max-memory or --max-batch-tokens"
        )
    return pages
