"""The memory and CPUs that this process may use, within its container's limits."""

import ctypes
import gc
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from ..api.errors import SetupError, first_line

CGROUP = Path("/sys/fs/cgroup")
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # options of glibc's mallopt
_OLDEST_DRIVERS = {"12": 525, "13": 580}  # by CUDA's major version


def _numbers(*files: Path) -> list[int]:
    """The numbers in these files, or none if one is missing or says "max"."""
    try:
        return [int(word) for file in files for word in file.read_text("ascii").split()]
    except (OSError, ValueError):
        return []


def cpu_limit(root: Path = CGROUP) -> int:
    cores = len(os.sched_getaffinity(0))
    quota = _numbers(root / "cpu.max") or _numbers(
        root / "cpu/cpu.cfs_quota_us", root / "cpu/cpu.cfs_period_us"
    )
    return min(cores, math.ceil(quota[0] / quota[1])) if quota and quota[0] > 0 else cores


def host_memory(root: Path = CGROUP) -> int:
    free = psutil.virtual_memory().available
    for folder, limit, used in (
        (root, "memory.max", "anon"),
        (root / "memory", "memory.limit_in_bytes", "total_rss"),
    ):
        if limits := _numbers(folder / limit):
            # The kernel's own usage figure counts file cache, which it gives back on demand.
            with suppress(OSError):
                words = (folder / "memory.stat").read_text("ascii").split()
                limits[0] -= int(dict(zip(words[::2], words[1::2], strict=True)).get(used, 0))
            free = min(free, limits[0])
    return max(0, free)


def start_cuda(gpu: int) -> None:
    """Make `gpu` this thread's device. Otherwise torch would also take memory on GPU 0."""
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        # transformers loads all weights into one block. Only with this setting can the parts of it
        # that quantizing and merging free go back to the driver, and so to the KV cache.
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    try:
        torch.cuda.set_device(gpu)
    except RuntimeError as error:
        remedy = "check nvidia-smi"
        cuda = torch.version.cuda or ""
        if "driver" in str(error) and (driver := _OLDEST_DRIVERS.get(cuda.split(".")[0])):
            remedy = (
                f"this torch is built for CUDA {cuda}, which needs NVIDIA driver {driver} or "
                "newer: upgrade the driver, install a torch built for an older CUDA"
            )
        raise SetupError(
            f"CUDA does not start on GPU {gpu} ({first_line(error)}); {remedy}, "
            "or use --device-map cpu"
        ) from None
    major, minor = torch.cuda.get_device_capability(gpu)
    built_for = re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))
    oldest = min(map(int, built_for), default=0)
    if oldest > 10 * major + minor:
        raise SetupError(
            f"GPU {gpu} is sm_{major}{minor}, and this torch is built for sm_{oldest} and newer; "
            "install a torch built for an older CUDA, or use --device-map cpu"
        )


def give_back_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    trim_heap()


def trim_heap() -> None:
    """Return the small blocks that have been freed to the OS."""
    with suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def frugal_allocation() -> Iterator[None]:
    """Inside, large blocks go back to the OS when freed. Afterwards they are kept, for speed.

    `malloc_trim` misses the top of a thread's heap, where a load would leave up to 64 MB each.
    """
    tune = getattr(ctypes.CDLL(None), "mallopt", lambda option, size: None)
    tune(_MMAP_THRESHOLD, 1 << 20)
    tune(_TRIM_THRESHOLD, 4 << 20)  # with less, a loop's temporaries fault in anew at each turn
    try:
        yield
    finally:  # the values that glibc would reach by itself
        tune(_MMAP_THRESHOLD, 32 << 20)
        tune(_TRIM_THRESHOLD, 64 << 20)
