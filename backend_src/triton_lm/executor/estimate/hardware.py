"""The devices that an estimate is for: this machine's, or GPUs of given sizes."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import NamedTuple

import torch

from ...api.errors import SetupError
from ...api.settings import Device, Settings
from ...devices.memory.lease import Lease
from ...devices.memory.plan import Card
from ...loading.placement import gpus_for

_CUDA_CONTEXT = 600 << 20  # with cuBLAS; it differs a little between cards and drivers
_ANY_HOST = 1 << 50  # the memory beside GPUs of another machine


class Hardware(NamedTuple):
    gpus: list[int]  # those that one rank may use
    card_of: Callable[[Device], Card]
    has_bf16: bool


def this_machine(settings: Settings, resources: ExitStack) -> Hardware:
    """What other models' caches can give up counts as free, as in a load."""
    gpus = gpus_for(settings)
    gpus = gpus[:1] if settings.tensor_parallel > 1 else gpus
    lease = resources.enter_context(closing(Lease("an estimate", gpus or ["cpu"])))
    has_bf16 = all(torch.cuda.get_device_capability(gpu)[0] >= 8 for gpu in gpus)
    return Hardware(gpus, lease.card, has_bf16)


def empty_gpus(settings: Settings, sizes: list[int]) -> Hardware:
    """With several ranks, one size stands for all their GPUs."""
    ranks = settings.tensor_parallel
    if ranks > 1:
        if len(sizes) not in (1, ranks):
            raise SetupError(f"--gpu-memory must give 1 size or {ranks}, one for each rank")
        sizes = [min(sizes)]
    gpus = gpus_for(settings, len(sizes))
    if not gpus:
        raise SetupError("--device-map or --max-memory allows no GPU; drop it or --gpu-memory")

    def card_of(device: Device) -> Card:
        total = sizes[device] if isinstance(device, int) else _ANY_HOST
        return Card(total, max(0, total - _CUDA_CONTEXT))

    return Hardware(gpus, card_of, has_bf16=True)
