"""Stacks the LoRAs' weights by layer, and gives each layer its stack."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate

import torch
from torch import Tensor

from ...api.errors import SetupError
from ...api.settings import format_size
from ...kernels.cpu.matrix import narrowest
from ...kernels.reference.lora import LowRank
from ...layers.linear import Linear
from ...layers.lora import LayerLoras
from ...logs import log
from ..loaded import LoadedModel
from .reader import Factors
from .slots import lora_dtype


def attach_loras(loaded: LoadedModel, loras: Iterable[dict[str, Factors]]) -> None:
    """They are numbered from 1 in this order, and any slots follow them.

    Each is narrowed before the next is read.
    """
    slots = loaded.lora_slots
    layers = dict(loaded.model.named_modules())
    by_layer: defaultdict[str, dict[int, Factors]] = defaultdict(dict)
    num_layers = [0]  # that each number changes
    for number, lora in enumerate(loras, 1):
        paths = lora.keys() & layers.keys()  # which leaves out those of a tower that is not loaded
        num_layers.append(len(paths))
        for path in paths:
            down, up, scale = lora[path]
            by_layer[path][number] = Factors(_narrow(down, loaded), _narrow(up, loaded), scale)
    num_fixed = len(num_layers) - 1
    if slots:
        for path, blanks in slots.blanks():
            by_layer[path] |= blanks
        num_layers.append(slots.num_layers)
    loaded.checked_lora = num_layers.index(max(num_layers))
    count = slots.numbers.stop if slots else len(num_layers)
    stacks = {}
    while by_layer:
        path, factors = by_layer.popitem()
        layer = layers[path]
        stacks[path] = _stack(factors, count)
        layer.loras = LayerLoras({0: stacks[path]}, loaded.kernels)
        if not isinstance(layer, Linear):
            layer.register_forward_hook(layer.loras.hook)
    size = format_size(sum(stack.down.nbytes + stack.up.nbytes for stack in stacks.values()))
    if slots:
        slots.take_over(stacks)
        log.info("%d LoRAs and %d slots for more take %s", num_fixed, len(slots.numbers), size)
    else:
        log.info("%d LoRAs take %s", num_fixed, size)


def _narrow(weight: Tensor, loaded: LoadedModel) -> Tensor:
    """In fp32 nothing is rounded. Any other precision is coarser than 16 bits for the LoRA."""
    precision = loaded.precision
    if precision.name == "fp32":
        return weight.to(narrowest(weight) if loaded.platform.repacks_weights else torch.float32)
    narrow = weight.to(lora_dtype(precision))
    if not narrow.isfinite().all():
        raise SetupError("a LoRA's weights overflow fp16; use --precision bf16 or fp32")
    return narrow


def _stack(factors: dict[int, Factors], count: int) -> LowRank:
    """`factors` are by number, for those of `count` numbers that change this layer."""
    ranks = [len(factors[number].down) if number in factors else 0 for number in range(count)]
    owners = torch.arange(count).repeat_interleave(torch.tensor(ranks))
    down = torch.cat([lora.down for lora in factors.values()])
    up = torch.cat([lora.up.T for lora in factors.values()]).contiguous()
    dtype = torch.promote_types(down.dtype, up.dtype)
    return LowRank(
        down=down.to(dtype),
        up=up.to(dtype),
        scales=torch.tensor([float(factors[number].scale) for number in owners.tolist()]),
        owners=owners,
        bounds=torch.tensor([*accumulate(ranks, initial=0)]),
        max_rank=max(ranks),
    )
