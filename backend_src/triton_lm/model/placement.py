"""Where the weights go, leaving room for the cache."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..api.errors import SetupError
from ..api.settings import (
    MAX_SCORED,
    Device,
    Settings,
    format_size,
    is_split,
    parse_device_map,
    parse_max_memory,
    parse_size,
)
from .experts.split import stack_names
from .linear import is_stock_linear
from .machine import free_memory, host_memory
from .precision import TRAITS, Precision

_WORKING_MEMORY = 1 << 30  # kept from the weights on each GPU, for activations and graphs
_SAMPLER_COPIES = 8  # of the fp32 logits that sampling may hold, if it has to sort
_COUNT_BYTES = 5  # for each sequence and vocabulary entry, in the tables for penalties
_CACHE_SHARE = 0.1  # of each GPU, kept from the weights when no cache size is given
_LAYER_SLACK = 1.25  # layers are placed whole, so they do not fill a GPU to the brim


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


def weight_bytes(skeleton: Any, precision: Precision, reads_experts_narrow: bool = False) -> int:
    head = skeleton.get_output_embeddings()
    layers: list[Any] = [m for m in skeleton.modules() if is_stock_linear(m) and m is not head]
    linear = {id(layer.weight) for layer in layers}
    plain = precision.dtype.itemsize
    narrow = precision.traits.linear_bytes or plain
    widths = dict.fromkeys(linear, narrow)
    if reads_experts_narrow:
        stacks = (getattr(m, name) for m in skeleton.modules() for name in stack_names(m))
        widths |= dict.fromkeys(map(id, stacks), TRAITS["int8-weights"].linear_bytes)
    return int(sum(w.numel() * widths.get(id(w), plain) for w in skeleton.parameters()))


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
            kept += settings.max_sequences * vocab_size * _COUNT_BYTES
        if device != "cpu" or not gpus:
            kept += cache // max(1, len(gpus)) or int(size * _CACHE_SHARE)
        budgets[device] = min(max(0, size - kept), limits.get(device, size))
    return budgets


def place(settings: Settings, precision: Precision, size: int, vocab_size: int) -> dict[str, Any]:
    """The placement arguments of from_pretrained, for weights of `size` bytes."""
    device_map = parse_device_map(settings.device_map)
    if isinstance(device_map, dict) and is_split(device_map.values()):
        if "disk" in device_map.values() and not settings.offload_folder:
            raise SetupError("the device map puts weights on disk; add --offload-folder")
        return {"device_map": device_map}
    gpus, splits = gpus_for(settings), isinstance(device_map, str)
    offloads = splits and precision.traits.offloads
    first: Device = gpus[0] if gpus else "cpu"
    free = {first: _free_memory(first)}
    alone = weight_budgets(settings, free, vocab_size)[first]
    # To accelerate, auto means balanced. But GPUs take turns, and a split model has no graphs.
    if size <= alone and (device_map in ("auto", "sequential") or not splits or len(gpus) <= 1):
        return {"device_map": {"": first}}
    for gpu in gpus[1:]:  # asked only now, so that a GPU which is left out gets no context
        room = sum(weight_budgets(settings, free, vocab_size).values())
        if device_map != "sequential" or room < size * _LAYER_SLACK:
            free[gpu] = _free_memory(gpu)
    if offloads:
        free["cpu"] = host_memory()
    budgets = weight_budgets(settings, free, vocab_size)
    room = sum(budgets.values()) if splits else alone
    if size > room and not (offloads and settings.offload_folder):
        disk = "--offload-folder" if offloads else "--offload-folder with an unquantized precision"
        raise SetupError(
            f"the weights need {format_size(size)} in {precision.name} and {format_size(room)} is "
            f"available, {format_size(size - room)} too little; try a smaller --precision, a "
            f"larger --max-memory, a smaller --kv-cache-memory, or {disk}"
        )
    return {"device_map": device_map, "max_memory": budgets}


def _free_memory(device: Device) -> int:
    return free_memory(torch.device(device if device == "cpu" else f"cuda:{device}"))


def devices_of(model: nn.Module) -> list[Device]:
    """Where the weights are. Offloaded parameters say "meta", so the map is asked first."""
    places = getattr(model, "hf_device_map", None) or {"": next(model.parameters()).device}
    devices = (
        p if isinstance(p, int | str) else p.index if p.type == "cuda" else p.type
        for p in places.values()
    )
    return list(dict.fromkeys(devices))
