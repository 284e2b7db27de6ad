"""Where the weights go, leaving room for the cache."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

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
from ..devices.memory.plan import Card, Holder, NoRoomError, Wants
from ..quantization.precision import Precision

_WORKING_MEMORY = 1 << 30  # kept from the weights on each GPU, for activations and graphs
_SAMPLER_COPIES = 8  # of the fp32 logits that sampling may hold, if it has to sort
_COUNT_BYTES = 5  # for each sequence and vocabulary entry, in the tables for penalties
_CACHE_SHARE = 0.1  # of each GPU, kept from the weights when no cache size is given
_LEAST_CACHE = 1 << 28  # kept instead, where the weights would otherwise not fit
_LAYER_SLACK = 1.25  # layers are placed whole, so they do not fill a GPU to the brim
_BUS_RATE, _DISK_RATE = 25e9, 5e9  # bytes a second, of PCIe 4 and of a fast SSD


def gpus_for(settings: Settings, count: int | None = None) -> list[int]:
    """The GPUs that these settings allow, of this machine's or of `count` others."""
    present = range(torch.cuda.device_count() if count is None else count)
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


def most_logit_rows(settings: Settings) -> int:
    rows = settings.max_sequences + MAX_SCORED
    return min(rows, settings.max_batch_tokens or rows)


def sampler_bytes(settings: Settings, vocab_size: int) -> int:
    return most_logit_rows(settings) * vocab_size * 4 * _SAMPLER_COPIES


def working_bytes(settings: Settings, vocab_size: int, is_first: bool) -> int:
    """What a GPU needs beside the weights and the cache. The first also runs the sampler."""
    if not is_first:
        return _WORKING_MEMORY
    counts = settings.max_sequences * vocab_size * _COUNT_BYTES
    return _WORKING_MEMORY + sampler_bytes(settings, vocab_size) + counts


def weight_budgets(
    settings: Settings, free: Mapping[Device, int], vocab_size: int, tight: bool = False
) -> dict[Device, int]:
    """What the weights may take on each device, leaving room for the cache."""
    gpus = [device for device in free if device != "cpu"]
    cache = parse_size(settings.kv_cache_memory) if settings.kv_cache_memory else 0
    limits = parse_max_memory(settings.max_memory) if settings.max_memory else {}
    budgets = {}
    for device, size in free.items():
        kept = 0 if device == "cpu" else working_bytes(settings, vocab_size, device == gpus[0])
        if device != "cpu" or not gpus:
            default = _LEAST_CACHE if tight and gpus else int(size * _CACHE_SHARE)
            kept += cache // max(1, len(gpus)) or default
        budgets[device] = min(max(0, size - kept), limits.get(device, size))
    return budgets


class Placement(NamedTuple):
    arguments: dict[str, Any]  # for from_pretrained
    weights: dict[Device, int]  # the most bytes that each device will get


def place(
    settings: Settings,
    precision: Precision,
    size: int,
    vocab_size: int,
    card_of: Callable[[Device], Card],
    gpus: list[int] | None = None,
) -> Placement:
    """For weights of `size` bytes. What other models' caches can give up counts as free."""
    device_map = parse_device_map(settings.device_map)
    gpus = gpus_for(settings) if gpus is None else gpus
    cards: dict[Device, Card] = {}

    def budgets(devices: Iterable[Device], tight: bool = False) -> dict[Device, int]:
        free = {device: cards[device].obtainable for device in devices}
        return weight_budgets(settings, free, vocab_size, tight)

    def spread(limits: dict[Device, int], **arguments: Any) -> Placement:
        weights = {device: min(size, limit) for device, limit in limits.items()}
        return Placement({"device_map": device_map, **arguments}, weights)

    if isinstance(device_map, dict) and is_split(device_map.values()):
        if "disk" in device_map.values() and not settings.offload_folder:
            raise SetupError("the device map puts weights on disk; add --offload-folder")
        must_stay = not (precision.traits.offloads or precision.prequantized)
        if must_stay and {"cpu", "disk"} & set(device_map.values()):
            raise SetupError(
                f"{precision.name} cannot be offloaded; change --device-map, "
                "or use --precision int8-weights"
            )
        cards |= {gpu: card_of(gpu) for gpu in gpus}
        return spread(budgets(cards))

    # A GPU is asked only when it is needed, so that one which is left out gets no context.
    devices: Sequence[Device] = gpus or ["cpu"]
    for device in devices:
        if device_map == "sequential" and sum(budgets(cards).values()) >= size * _LAYER_SLACK:
            break
        cards[device] = card_of(device)
        # To accelerate, auto means balanced. But GPUs take turns, so a split gains no speed.
        is_alone = len(devices) == 1
        may_take_all = device_map == "auto" or (device_map == "sequential" and len(cards) == 1)
        if (is_alone or may_take_all) and size <= budgets([device], tight=is_alone)[device]:
            return Placement({"device_map": {"": device}}, {device: size})
    offloads = isinstance(device_map, str) and precision.traits.offloads
    for tight in (False, True):
        if size <= sum(budgets(cards, tight).values()):
            if offloads:  # layers are placed whole, so the last one may not fit
                cards["cpu"] = card_of("cpu")
            return spread(budgets(cards, tight), max_memory=budgets(cards, tight))

    need = f"the weights need {format_size(size)} in {precision.name}"
    room = sum(budgets(cards, tight=True).values())
    empty = {device: card.obtainable_alone for device, card in cards.items()}
    room_alone = sum(weight_budgets(settings, empty, vocab_size, tight=True).values())
    # Offloading for others' sake would outlast them, as when the old model of a reload leaves.
    if size <= room_alone or room < room_alone / 2:
        raise NoRoomError(
            f"{need}, and others have left only {format_size(room)} for them; unload one of those "
            "first, try a smaller --precision, or choose to offload with --max-memory"
        )
    if offloads:
        cards["cpu"] = card_of("cpu")
        room = sum(budgets(cards).values())
    if size > room and not (offloads and settings.offload_folder):
        disk = "--offload-folder" if offloads else "--offload-folder with an unquantized precision"
        raise NoRoomError(
            f"{need} and {format_size(room)} is available, {format_size(size - room)} too little; "
            "try a smaller --precision, a larger --max-memory, a smaller --kv-cache-memory, "
            f"or {disk}"
        )
    return spread(budgets(cards), max_memory=budgets(cards))


def claims(
    placement: Placement, settings: Settings, vocab_size: int, blank: Holder
) -> dict[Device, Holder]:
    """What a model asks of its cards before it has loaded, and knows the shape of its cache."""
    gpus = [device for device in placement.weights if device != "cpu"]
    wants = Wants(0, 0, sys.maxsize)
    if settings.kv_cache_memory:
        wants = Wants.exactly(parse_size(settings.kv_cache_memory) // max(1, len(gpus)))
    needs = dict(placement.weights)
    for gpu in gpus:
        needs[gpu] += working_bytes(settings, vocab_size, gpu == gpus[0])
    return {device: replace(blank, working=need, wants=wants) for device, need in needs.items()}


def offloading_cost(model: nn.Module, places: list[Device]) -> str:
    """For the log. A step reads all the weights, so it has to fetch those that are offloaded."""
    whole = sum(weight.nbytes for weight in model.parameters())
    offloaded = sum(weight.nbytes for weight in model.parameters() if weight.is_meta)
    if not offloaded:
        return "no weights fit on a GPU, so the whole model runs on the CPU"
    source, rate = ("an SSD", _DISK_RATE) if "disk" in places else ("PCIe 4", _BUS_RATE)
    return (
        f"{format_size(offloaded)} of the {format_size(whole)} of weights are offloaded, and every "
        f"step fetches them again: at the speed of {source}, a request gets at most "
        f"{rate / offloaded:,.1f} tokens/s; a smaller --precision or more memory avoids that"
    )


def devices_of(model: nn.Module) -> list[Device]:
    """Where the weights are. Offloaded parameters say "meta", so the map is asked first."""
    places = getattr(model, "hf_device_map", None) or {"": next(model.parameters()).device}
    devices = (
        p if isinstance(p, int | str) else p.index if p.type == "cuda" else p.type
        for p in places.values()
    )
    return list(dict.fromkeys(devices))
