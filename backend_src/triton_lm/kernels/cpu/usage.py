"""Measures how many cores a thread and its OpenMP team can have, from Linux's own counters."""

import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

PROC = Path("/proc")


@dataclass(frozen=True)
class Window:
    """What happened between two readings."""

    seconds: float
    free_cores: float  # those that the team ran on, and those that nothing ran on
    waited: float  # the seconds that the team's threads were ready to run but had no core, summed


@dataclass(frozen=True)
class Reading:
    """Running totals, in seconds."""

    clock: float
    unused: dict[int, float]  # by core
    ran: dict[int, float]  # by thread
    waited: dict[int, float]  # by thread

    def since(self, earlier: "Reading") -> Window:
        seconds = self.clock - earlier.clock
        cores = self.unused.keys() & earlier.unused.keys()  # the affinity may have changed
        unused = sum(self.unused[core] - earlier.unused[core] for core in cores)
        ran = _increase(earlier.ran, self.ran)
        return Window(seconds, (unused + ran) / seconds, _increase(earlier.waited, self.waited))


def read_usage(proc: Path = PROC) -> Reading:
    """A sandbox without these counters reads as a team that never waits."""
    ran, waited = {}, {}
    for thread in _team(proc):
        with suppress(OSError, ValueError):  # the thread has ended
            with open(f"{proc}/self/task/{thread}/schedstat", "rb", buffering=0) as file:
                running_ns, waiting_ns, _ = file.read().split()
            ran[thread] = int(running_ns) / 1e9
            waited[thread] = int(waiting_ns) / 1e9
    return Reading(time.monotonic(), _unused_seconds(proc), ran, waited)


def _team(proc: Path) -> set[int]:
    """This thread, and those that Python did not start. A busy tokenizer is a neighbour too."""
    others = {thread.native_id for thread in threading.enumerate()} - {threading.get_native_id()}
    try:
        return {int(name) for name in os.listdir(proc / "self/task") if int(name) not in others}
    except OSError:
        return set()


def _unused_seconds(proc: Path) -> dict[int, float]:
    """For each core that we may use. What a hypervisor steals counts, as no neighbour had it."""
    allowed = {f"cpu{core}": core for core in os.sched_getaffinity(0)}
    unused = {}
    with suppress(OSError), open(proc / "stat", encoding="ascii") as lines:
        for line in lines:
            if not line.startswith("cpu"):
                break
            name, *ticks = line.split()
            if name in allowed:
                idle, iowait, steal = (int(ticks[column]) for column in (3, 4, 7))
                unused[allowed[name]] = (idle + iowait + steal) / os.sysconf("SC_CLK_TCK")
    return unused


def _increase(before: dict[int, float], after: dict[int, float]) -> float:
    """A thread that has started since counts from zero."""
    return sum(total - before.get(thread, 0) for thread, total in after.items())
