"""Keeps a forwarding model's new version from being ready before its engine's.

Triton loads models in parallel, and an engine takes far longer. Asking Triton from `initialize`
can abort the server, so the forwarding model looks at the engine's processes instead.
"""

import os
import socket
import time
from contextlib import suppress
from pathlib import Path

import psutil

from ..api.errors import SetupError
from ..api.versions import versions_of

_START_SECONDS = 5  # Triton starts an engine's process twice: to ask for its config, and to load
_POLL_SECONDS = 0.25


def mark_loaded() -> socket.socket:
    """For as long as this socket is open, other processes can see that this one has loaded."""
    mark = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    mark.bind(_address(os.getpid()))
    return mark


def wait_for_engine(engine_dir: Path, version: int) -> None:
    """Wait while that version loads, and raise if it fails.

    An engine that has not begun gets only a moment: it may be queued for the thread that we hold.
    """
    folder = engine_dir / str(version)
    leaves_mark = (folder / "triton_lm/serving/rollout.py").is_file()
    if not leaves_mark or version == min(versions_of(engine_dir)):
        return
    began = False
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        pids = _stubs(folder)
        loaded = bool(pids) and all(map(_is_marked, pids))
        time.sleep(_POLL_SECONDS)  # also after the mark, for Triton to make the engine ready
        if loaded:
            return
        if pids:
            began = True
            deadline = time.monotonic() + _START_SECONDS
    if began:
        raise SetupError(f"version {version} of {engine_dir.name!r} did not load; see its error")


def _stubs(folder: Path) -> list[int]:
    """The processes of this server that run a version. Its model.py is their first argument."""
    pids = []
    for stub in psutil.Process(os.getppid()).children():
        with suppress(psutil.Error):
            if Path("".join(stub.cmdline()[1:2])) == folder / "model.py":
                pids.append(stub.pid)
    return pids


def _is_marked(pid: int) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(_address(pid)) == 0


def _address(pid: int) -> str:
    # Containers can share their sockets while each has process ids of its own.
    return f"\0triton-lm-loaded-{os.readlink('/proc/self/ns/pid')}-{pid}"
