"""Cleans up after this process even if it is killed.

A second, small process waits on a pipe, which the kernel closes when this one ends. That process
runs this file as a script, so the file imports only the standard library.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp


@dataclass(frozen=True)
class Reaper:
    folder: Path  # temporary; shared-memory regions whose names start with its name go with it
    pipe: int  # each line written to it is the id of a process group that is to be killed too


@contextmanager
def reaping() -> Iterator[Reaper]:
    """On an orderly exit this only removes files: the caller stops its own children."""
    folder = Path(mkdtemp(prefix="triton-lm-"))
    with subprocess.Popen(
        [sys.executable, "-I", "-S", __file__, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # out of reach of a signal to this process's group
    ) as process:
        assert process.stdin
        try:
            yield Reaper(folder, process.stdin.fileno())
        finally:
            _remove(folder)
            process.kill()


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    for region in Path("/dev/shm").glob(f"{folder.name}*"):
        region.unlink(missing_ok=True)


def _reap(folder: Path) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager sends it to every process
    for group in sys.stdin.read().split():
        with suppress(ProcessLookupError):
            os.killpg(int(group), signal.SIGKILL)
    time.sleep(0.1)  # a killed process may still finish creating a file
    _remove(folder)


if __name__ == "__main__":
    _reap(Path(sys.argv[1]))
