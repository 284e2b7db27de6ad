"""Starts and tunes the Python processes that run this copy of the package."""

import ctypes
import gc
import signal
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

ENGINE_PROCESS = "triton-lm-core"  # its name, as `top` shows it
# Triton imports a stamp's copy as `1.triton_lm`. Pickles use that name, so a child must too.
IMPORT_ROOT = Path(__file__).parents[__name__.count(".")]


class Child(NamedTuple):
    process: "subprocess.Popen[bytes]"
    socket: socket.socket  # to its standard input


def start_engine_process() -> Child:
    """It waits for a `Load`, and ends if its socket closes or the calling thread ends."""
    first = (
        "import gc; gc.disable(); "  # until the imports are over
        f"importlib.import_module('{__package__}.import_cache').install(); "
    )
    command = command_for(f"{__package__}.engine.process", first=first)
    ours, theirs = socket.socketpair()
    with theirs:
        return Child(subprocess.Popen(command, stdin=theirs.fileno()), ours)


_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15


def command_for(
    module: str, *python_flags: str, root: Path = IMPORT_ROOT, first: str = ""
) -> list[str]:
    """The command that calls a module's `main`, with the packages that this process has.

    The module comes from the copy in `root`. Arguments that are appended reach it in sys.argv.
    `first` holds statements that run before the module is imported.
    """
    path = [str(root), *filter(None, sys.path)]
    program = (
        f"import sys; sys.path[:] = {path!a}; "  # first, as the working directory is in it
        f"import importlib; {first}importlib.import_module({module!r}).main()"
    )
    # -B, because in poll mode a write into a stamp reloads its model.
    return [_python_executable(), "-B", *python_flags, "-c", program]


def _python_executable() -> str:
    """Inside Triton, sys.executable need not be a Python."""
    if Path(sys.executable).name.startswith("python"):
        return sys.executable
    folder = sysconfig.get_config_var("BINDIR")
    return str(Path(folder, f"python{sysconfig.get_python_version()}"))


def live_with_parent(name: str) -> None:
    """Call it first in a child of the stub. `name` is what `top` shows."""
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_NAME, name.encode())
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    for number in (signal.SIGINT, signal.SIGTERM):  # Triton drains first, and the stub then ends us
        signal.signal(number, signal.SIG_IGN)


def calm_the_collector() -> None:
    """Call it once a process has loaded. What exists then is never looked at again.

    A step makes thousands of objects that are gone by the next. At Python's own threshold of 700,
    the collector would walk through them, and through every running request, again and again.
    """
    gc.freeze()
    gc.set_threshold(50_000)
