"""Compiles kernels.c once per machine, loads it, and calls it."""

import ctypes
import functools
import hashlib
import os
import shlex
import struct
import subprocess
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from enum import IntEnum
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...api.errors import first_line
from ...logs import log
from ...start_cache import cache_folder, read_own
from .instruction_sets import InstructionSet, usable
from .threads import adjust_threads_if_due

_SOURCE = Path(__file__).with_name("kernels.c")
# torch has loaded libgomp by now, so the kernels share its threads and its thread count.
_FLAGS = shlex.split("-O2 -ftree-vectorize -fno-math-errno -fopenmp -shared -fPIC -lm")
_CALL_BYTES = 13 * 8
_PLAY_SECONDS = 0.05  # a longer run of calls may be stalled, so it pauses to adjust the threads
RUN = 64  # as in tile.h
WIDEST_VECTOR = 16  # in floats; most kernels leave other widths to the reference


class Kind(IntEnum):
    """How weights are stored, as kernels.c numbers it."""

    F32, BF16, F16, INT8, INT16, BF16_PAIRS = range(6)
    INT4_ZEROS, TABLE4, INT8_ZEROS, FP8 = range(6, 10)


FLOAT_KINDS = {torch.float32: Kind.F32, torch.bfloat16: Kind.BF16, torch.float16: Kind.F16}


class Kernel(IntEnum):
    """As kernels.c numbers them."""

    LINEAR, COMBINE, SILU_GATE, GELU, NORM, ROTATE, ATTEND, ADD_LORA, DRAW = range(9)
    CONVOLVE, RECUR, GATED_NORM, CHOOSE_KEYS, ATTEND_SPANS, ATTEND_FULLY, ATTEND_TEXTS = range(
        9, 16
    )


class Library(NamedTuple):
    functions: ctypes.CDLL
    instruction_set: InstructionSet


# While a tape records: takes each call, and the objects that must outlive it.
recording: ContextVar[Callable[[bytes, object], None] | None] = ContextVar("tape", default=None)


@functools.cache
def load() -> Any:
    """The Library for the fastest instruction set that compiles, or None."""
    problem = "the CPU has no AVX2"
    for instruction_set in usable():
        try:
            functions = _open([*_FLAGS, *instruction_set.flags])
        except OSError as error:  # an old compiler may lack only the newest instructions
            problem = first_line(error)
            continue
        functions.play.argtypes = [ctypes.c_char_p, ctypes.c_int64, ctypes.c_double]
        functions.play.restype = ctypes.c_int64
        log.info("the CPU kernels use %s", instruction_set.name)
        return Library(functions, instruction_set)
    log.warning("serving without the CPU kernels, which is slower: %s", problem)
    return None


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def dense(x: Tensor, width: int) -> Tensor:
    """The kernels read raw memory, so anything unexpected must stop here."""
    if x.dtype is not torch.float32 or x.shape[-1] != width or not x.is_cpu:
        raise TypeError(f"expected fp32 [..., {width}] on the CPU, got {x.dtype} {x.shape}")
    return x.contiguous()


def encode_call(kernel: Kernel, *arguments: float) -> bytes:
    """The struct Call of kernels.c. Addresses are integers, and floats have the type float."""
    kinds = "".join(["d" if type(value) is float else "q" for value in arguments])
    return struct.pack(f"q{kinds}", kernel, *arguments).ljust(_CALL_BYTES, b"\0")


def play(calls: bytes) -> None:
    """Make packed calls in order, without the GIL."""
    while calls:
        adjust_threads_if_due()
        made = load().functions.play(calls, len(calls) // _CALL_BYTES, _PLAY_SECONDS)
        if made < 0:
            raise MemoryError("a CPU kernel could not get its scratch memory")
        calls = calls[made * _CALL_BYTES :]


def call(kernel: Kernel, *arguments: float, keep: object = None) -> None:
    """Run a kernel, and tell the tape if one is recording. `keep` owns memory that it reads."""
    packed = encode_call(kernel, *arguments)
    play(packed)
    if note := recording.get():
        note(packed, keep)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _open(flags: list[str]) -> ctypes.CDLL:
    """A cached library is named after its recipe and its own bytes.

    The second digest shows a file that a crash or a full disk cut short. Loading such a file
    would end the process with SIGBUS.
    """
    sources = sorted(_SOURCE.parent.glob("*.[ch]"))
    recipe = _digest(b"".join(map(Path.read_bytes, sources)) + str(flags).encode())
    cache = cache_folder()

    def cache_path(library: bytes) -> Path:
        return cache / f"kernels-{recipe}-{_digest(library)}.so"

    for cached in cache.glob(f"kernels-{recipe}-*.so"):
        content = read_own(cached)
        if content and cached == cache_path(content):
            return ctypes.CDLL(str(cached))
    try:
        cache.mkdir(parents=True, exist_ok=True)
        scratch, keep = TemporaryDirectory(dir=cache), True
    except OSError:  # a read-only home: compile at each start
        scratch, keep = TemporaryDirectory(), False
    with scratch as folder:
        log.info("compiling the CPU kernels, which takes a few seconds once")
        built = Path(folder, "kernels.so")
        compiler = shlex.split(os.environ.get("CC") or "gcc")
        result = subprocess.run([*compiler, _SOURCE, *flags, "-o", built], capture_output=True)
        if result.returncode:
            raise OSError(f"{compiler[0]} failed: {result.stderr.decode(errors='replace')}")
        built.chmod(0o755)  # whatever the umask, or `read_own` might refuse it
        if keep:
            with suppress(PermissionError):  # another user's file has that name
                built = built.replace(cache_path(built.read_bytes()))
        return ctypes.CDLL(str(built))
