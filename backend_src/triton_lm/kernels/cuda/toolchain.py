"""Checks that this machine can build the CUDA kernels, and names what it lacks.

The Triton language starts every kernel through a launcher in C, which it compiles on first use.
Without this check, a missing header would show as one lost fast path after another.
"""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path
from tempfile import TemporaryFile

import torch

from ...api.errors import SetupError, first_line

_OLDEST_CAPABILITY = (7, 0)  # before it, ptxas refuses the kernels' cache hints


def has_kernels(gpu: int | torch.device) -> bool:
    return torch.cuda.get_device_capability(gpu) >= _OLDEST_CAPABILITY


def require_toolchain(gpus: list[int]) -> None:
    """Build the launcher now, if any of these GPUs will run our kernels."""
    if not any(map(has_kernels, gpus)):
        return
    if problems := _problems():
        raise SetupError(
            f"the CUDA kernels cannot be built: {'; '.join(problems)}; "
            "or use --eager to serve without them, which is much slower"
        )


def _problems() -> list[str]:
    try:  # only torch's CUDA builds bring the triton package
        from triton import knobs
        from triton.backends.nvidia.driver import CudaUtils

        from . import launch  # noqa: F401  (an old triton lacks what it imports)
    except ImportError as error:
        return [f"{first_line(error)}, so install the Python package triton that torch requires"]

    cache_problems = _cache_problems(knobs.cache.dir)
    try:
        CudaUtils()  # needs no compiler if the cache holds the launcher already
    except Exception as error:
        known = [*_compiler_problems(), *_header_problems(), *_driver_problems(), *cache_problems]
        return known or [_other_problem(error)]
    return cache_problems


def _compiler_problems() -> list[str]:
    named = os.environ.get("CC")
    if named is None:
        if shutil.which("gcc") or shutil.which("clang"):
            return []
        return ["there is no C compiler, so install the package gcc"]
    if shutil.which(named):
        return []
    return [f"CC is {named!r}, which is no program, so unset it or name a C compiler"]


def _header_problems() -> list[str]:
    folder = Path(sysconfig.get_path("include", "posix_prefix"))
    if (folder / "Python.h").exists():
        return []
    python = f"python{sysconfig.get_python_version()}"
    return [
        f"{folder} has no Python.h, so install the package {python}-dev ({python}-devel on RHEL)"
    ]


def _driver_problems() -> list[str]:
    from triton.backends.nvidia.driver import libcuda_dirs

    try:
        folders = libcuda_dirs()
    except (AssertionError, OSError, subprocess.CalledProcessError):  # it runs /sbin/ldconfig
        folders = []
    if any(Path(folder, "libcuda.so.1").exists() for folder in folders):
        return []
    return ["the driver's libcuda.so.1 was not found, so set TRITON_LIBCUDA_PATH to its folder"]


def _cache_problems(folder: str) -> list[str]:
    try:
        os.makedirs(folder, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except (OSError, UnicodeError) as error:  # the stub opens only paths in ASCII
        return [
            f"their cache {folder!r} cannot be written ({first_line(error)}), "
            "so set TRITON_CACHE_DIR to another folder"
        ]
    return []


def _other_problem(error: Exception) -> str:
    if isinstance(error, subprocess.CalledProcessError):
        return (
            f"{error.cmd[0]} failed on their launcher, so read its errors in the log, "
            "and install the package libc6-dev (glibc-devel on RHEL) if it lacks a header"
        )
    return (
        f"their launcher does not load ({first_line(error)}), "
        "so check that TRITON_CACHE_DIR is not on a noexec mount"
    )
