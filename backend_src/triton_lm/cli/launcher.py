"""Prepares a new process, and then replaces itself with tritonserver.

Popen's `preexec_fn` could do the same, but it makes Python fork, and a fork while gRPC's threads
run can crash the parent. Without it, Python uses vfork, which runs none of gRPC's fork handlers.

This file runs as a script, so it imports only the standard library.
"""

import ctypes
import os
import resource
import signal
import sys
from contextlib import suppress

_PR_SET_PDEATHSIG = 1


def launched(command: list[str], reaper_pipe: int, stack_bytes: int) -> list[str]:
    """The command line that runs `command`. The new process must inherit the pipe."""
    return [sys.executable, "-I", "-S", __file__, str(reaper_pipe), str(stack_bytes), *command]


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
    _launch(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
