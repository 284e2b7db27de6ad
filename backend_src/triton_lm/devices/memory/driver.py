"""What the driver knows of a device's memory. All sizes are in bytes."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil
import pynvml
import torch

from ...api.settings import Device
from ..machine import host_memory


def card_id(device: Device) -> str:
    """A name that is the same in every process, or "" for a CPU, whose memory the OS shares."""
    if isinstance(device, str):
        return ""
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}"


def total_and_free(device: Device) -> tuple[int, int]:
    """Asking a GPU makes a CUDA context on it, which holds a few hundred MiB for good."""
    if isinstance(device, str):
        free = host_memory()
        return free, free
    free, total = torch.cuda.mem_get_info(device)
    return total, free


def total_and_free_from_outside(gpu: Device) -> tuple[int, int]:
    """The same without a context, for a GPU that another rank uses."""
    with _nvml_handle(gpu) as handle:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    return memory.total, memory.free


def held_by_torch(device: Device) -> int:
    """In this process, with what it keeps for later tensors."""
    return 0 if isinstance(device, str) else torch.cuda.memory_reserved(device)


def spare_in_torch(gpu: torch.device) -> int:
    """What torch holds there that no tensor uses now."""
    return torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)


def programs(device: Device) -> dict[int, tuple[str, int]]:
    """The name and the memory of each process on a GPU, by pid. A container may hide them."""
    found = {}
    with suppress(pynvml.NVMLError), _nvml_handle(device) as handle:
        for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle):
            name = "a process"
            with suppress(psutil.Error):
                name = psutil.Process(process.pid).name()
            found[process.pid] = name, process.usedGpuMemory or 0
    return found


@contextmanager
def _nvml_handle(gpu: Device) -> Iterator[Any]:
    pynvml.nvmlInit()
    try:
        yield pynvml.nvmlDeviceGetHandleByUUID(card_id(gpu))
    finally:
        pynvml.nvmlShutdown()
