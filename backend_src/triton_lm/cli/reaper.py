"""Cleans up after this process even if it is killed.

A second, small process waits on a pipe, which the kernel closes when this one ends. It runs this
file as a script, and so does a child that it is to kill. So only the standard library is imported.
"""

import ctypes
import os
import resource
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

_SCRIPT = [sys.executable, "-I", "-S", __file__]
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Reaper:
    folder: Path  # temporary; shared-memory regions whose names start with its name go with it
    pipe: int  # each line written to it is the id of a process group that is to be killed too

    def launched(self, command: list[str], stack_bytes: int) -> list[str]:
        """The command line that prepares a process and runs `command`. It must inherit the pipe.

        Popen's `preexec_fn` makes Python fork, and a fork while gRPC's threads run can crash the
        parent. Without it, Python uses vfork, which runs none of gRPC's fork handlers.
        """
        return [*_SCRIPT, str(self.pipe), str(stack_bytes), *command]


@contextmanager
def reaping() -> Iterator[Reaper]:
    """On an orderly exit this only removes files: the caller stops its own children."""
    folder = Path(mkdtemp(prefix="triton-lm-"))
    with subprocess.Popen(
        [*_SCRIPT, folder],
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


def _launch(reaper_pipe: int, stack_bytes: int, command: list[str]) -> None:
    # The reaper acts once every copy of its pipe is closed, so it cannot miss this group.
    os.write(reaper_pipe, b"%d\n" % os.getpgrp())
    os.close(reaper_pipe)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))  # if the reaper is killed too
    hard = resource.getrlimit(resource.RLIMIT_STACK)[1]
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_STACK, (stack_bytes, hard))
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(command[0], command)


if __name__ == "__main__":
    match sys.argv[1:]:
        case [folder]:
            _reap(Path(folder))
        case [pipe, stack_bytes, *command]:
            _launch(int(pipe), int(stack_bytes), command)
