"""Compiles kernels.c once per machine and loads it."""

import ctypes
import functools
import hashlib
import logging
import os
import shlex
import subprocess
from collections.abc import Callable
from contextvars import ContextVar
from ctypes import c_float, c_int64, c_void_p
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from ..errors import first_line

log = logging.getLogger("triton_lm")

_SOURCE = Path(__file__).with_name("kernels.c")
# torch has loaded libgomp by now, so the kernels share its threads and its thread count.
_FLAGS = [
    "-O2",
    "-ftree-vectorize",
    "-mavx2",
    "-mfma",
    "-mf16c",
    "-fopenmp",
    "-shared",
    "-fPIC",
    "-lm",
]
_POINTER, _INT = [c_void_p], [c_int64]
_HEADS = _POINTER + 2 * _INT
_SIGNATURES: dict[str, list[Any]] = {
    "linear": 3 * _POINTER + _INT,
    "silu_gate": 2 * _POINTER + 2 * _INT,
    "rms_norm": 3 * _POINTER + 2 * _INT + [c_float],
    "rotate": _HEADS + 3 * _POINTER + 3 * _INT,
    "attend": 2 * _POINTER + 3 * _HEADS + _POINTER,
}

# While a tape records: each call, and the objects that must outlive it.
recording: ContextVar[list[tuple[Callable[[], Any], Any]] | None] = ContextVar("tape", default=None)


@functools.cache
def load() -> Any:
    """The kernels, or None where they cannot run."""
    try:
        if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
            raise OSError("the CPU has no AVX2")
        library = _open()
    except OSError as error:
        log.warning("serving without the CPU kernels, which is slower: %s", first_line(error))
        return None
    for name, signature in _SIGNATURES.items():
        getattr(library, name).argtypes = signature
    return library


def call(kernel: Any, *arguments: Any) -> None:
    """Run a kernel, and note the call if a tape is recording."""
    if kernel(*arguments):
        raise MemoryError("a CPU kernel could not get its scratch memory")
    if (calls := recording.get()) is not None:
        typed = (
            kind.from_param(each) for kind, each in zip(kernel.argtypes, arguments, strict=True)
        )
        # Indexing gives a function with no argtypes, which takes converted arguments as they are.
        calls.append((functools.partial(load()[kernel.__name__], *typed), arguments))


def _open() -> ctypes.CDLL:
    digest = hashlib.sha256(_SOURCE.read_bytes() + str(_FLAGS).encode()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "triton-lm")
    cached = cache / f"kernels-{digest}.so"
    if cached.exists():
        return ctypes.CDLL(str(cached))
    try:
        cache.mkdir(parents=True, exist_ok=True)
        scratch, keep = TemporaryDirectory(dir=cache), True
    except OSError:  # a read-only home: compile at each start
        scratch, keep = TemporaryDirectory(), False
    with scratch as folder:
        log.info("compiling the CPU kernels, which takes a few seconds once")
        built = Path(folder, cached.name)
        compiler = shlex.split(os.environ.get("CC") or "gcc")
        result = subprocess.run([*compiler, _SOURCE, *_FLAGS, "-o", built], capture_output=True)
        if result.returncode:
            raise OSError(f"{compiler[0]} failed: {result.stderr.decode(errors='replace')}")
        return ctypes.CDLL(str(built.replace(cached) if keep else built))
