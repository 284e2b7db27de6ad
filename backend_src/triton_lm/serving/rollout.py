"""Keeps a forwarding model's new version from being ready before its engine's.

Triton loads models in parallel, and an engine takes far longer. Asking Triton from `initialize`
can abort the server, so the forwarding model looks at the engine's processes instead.
"""

import asyncio
import os
import time
from contextlib import suppress
from pathlib import Path

import psutil

from ..api.errors import SetupError
from ..api.versions import versions_of
from .peers import Peers

_START_SECONDS = 5  # Triton starts an engine's process twice: to ask for its config, and to load
_POLL_SECONDS = 0.25


async def wait_for_engine(engine_dir: Path, peers: Peers) -> None:
    """Wait while its version with our own number loads, and raise if that fails.

    An engine that has not begun gets only a moment: it may be queued for the thread that we hold.
    """
    version = peers.me.version
    if version not in versions_of(engine_dir)[1:]:
        return
    has_begun = False
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        if pids := _stubs(engine_dir / str(version)):
            if pids <= peers.known.keys():
                return
            has_begun = True
            deadline = time.monotonic() + _START_SECONDS
        await asyncio.sleep(_POLL_SECONDS)
    if has_begun:
        raise SetupError(f"version {version} of {engine_dir.name!r} did not load; see its error")


def _stubs(folder: Path) -> set[int]:
    """The processes of this server that run a version. Its model.py is their first argument."""
    pids = set()
    for stub in psutil.Process(os.getppid()).children():
        with suppress(psutil.Error):
            if Path("".join(stub.cmdline()[1:2])) == folder / "model.py":
                pids.add(stub.pid)
    return pids
