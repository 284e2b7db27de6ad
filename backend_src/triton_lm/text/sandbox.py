"""Runs work whose cost a client controls in a child process, which dies at its limits.

A thread would not do. Neither llguidance nor a regular expression can be interrupted, and a failed
allocation in Rust ends the whole process. The limit is on CPU time, so that a busy machine refuses
nothing that an idle one accepts.
"""

import pickle
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, Full, LifoQueue
from typing import TypeVar

from ..api.errors import RequestError, describe_crash
from ..processes import command_for

T = TypeVar("T")

MAX_CPU_SECONDS = 1.5
MAX_MEMORY_BYTES = 512 << 20
# llguidance recurses once for each rule in a chain, and a few thousand overflow the usual 8 MiB,
# which would end the process. Stack that is never touched costs nothing.
STACK_BYTES = 256 << 20
_MAX_RECURSION = 10_000
_TOO_SLOW = f"takes longer than the limit of {MAX_CPU_SECONDS:g} s of CPU time"
_TOO_LARGE = f"takes more than the limit of {MAX_MEMORY_BYTES >> 20} MiB of memory"
_TOO_DEEP = f"goes deeper than the limit of {_MAX_RECURSION} nested calls"
_CRASHED = "failed in a child process"

_idle: LifoQueue["subprocess.Popen[bytes]"] = LifoQueue(maxsize=4)


def run(work: Callable[[], T], field: str, activity: str) -> T:
    """The result of `work`, or its RequestError. At a limit, the error names `activity`.

    `work` is pickled, and the child imports its module, which should therefore be light.
    """
    task = pickle.dumps(work)
    child = _take_child()
    assert child.stdin and child.stdout
    try:
        pickle.dump((task, field, activity), child.stdin)
        child.stdin.flush()
        outcome: T | Exception = pickle.load(child.stdout)
    except (EOFError, BrokenPipeError, pickle.UnpicklingError):
        raise _cause_of_death(_close(child), field, activity) from None
    try:
        _idle.put_nowait(child)
    except Full:
        _close(child)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _take_child() -> "subprocess.Popen[bytes]":
    with suppress(Empty):
        while (child := _idle.get_nowait()).poll() is not None:
            _close(child)
        return child
    return subprocess.Popen(
        command_for(__name__, "-S"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # a panic quotes the client's text
        start_new_session=True,  # Ctrl-C is for the server, which may still finish its requests
    )


def _close(child: "subprocess.Popen[bytes]") -> int:
    """Returns its exit status."""
    with suppress(BrokenPipeError), child:
        pass
    return child.wait()


def _cause_of_death(status: int, field: str, activity: str) -> Exception:
    if status == -signal.SIGPROF:
        return RequestError(field, f"{activity} {_TOO_SLOW}")
    if status in (-signal.SIGABRT, -signal.SIGSEGV):  # no more heap, or no more stack
        return RequestError(field, f"{activity} {_TOO_LARGE}")
    return RuntimeError(f"{activity} {_CRASHED}: its exit status is {status}")


def main() -> None:
    """The child's program. It ends when its input closes, as it does when the parent ends."""
    memory = MAX_MEMORY_BYTES + STACK_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process, whatever it is running
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    sys.setrecursionlimit(_MAX_RECURSION)
    threading.stack_size(STACK_BYTES)
    thread = threading.Thread(target=_answer_tasks)
    thread.start()
    thread.join()


def _answer_tasks() -> None:
    replies = sys.stdout.buffer
    sys.stdout = sys.stderr  # what a library prints is no reply
    with suppress(EOFError):
        while True:
            pickle.dump(_attempt(*pickle.load(sys.stdin.buffer)), replies)
            replies.flush()


def _attempt(task: bytes, field: str, activity: str) -> object:
    """The result, or the exception that the parent is to raise."""
    try:
        work = pickle.loads(task)  # its imports do not count against the limit
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
        return work()
    except RequestError as error:
        return error
    except MemoryError:
        return RequestError(field, f"{activity} {_TOO_LARGE}")
    except RecursionError:
        return RequestError(field, f"{activity} {_TOO_DEEP}")
    except BaseException as error:  # a panic in a library written in Rust is no Exception
        cause = " ".join(describe_crash(error).split())
        return RuntimeError(f"{activity} {_CRASHED}: {cause}")
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
