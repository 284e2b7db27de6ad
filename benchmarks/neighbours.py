"""Measures what a model keeps of its share of the cores beside other busy processes.

Linux divides the cores evenly among processes that can use them all. So beside N busy processes
the fair share is 1 / (N + 1) of the rate alone, or more if they leave whole cores idle.
"""

import argparse
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

from transformers import AutoTokenizer

from . import systems
from .common import MODEL, PROSE, spread
from .run import PLAIN
from .systems import THREADS, Ids, System

# It is busy for argv[1] seconds and sleeps for argv[2], until the benchmark ends.
NEIGHBOUR = """
import os, sys, time
parent = os.getppid()
while os.getppid() == parent:
    end = time.monotonic() + float(sys.argv[1])
    while time.monotonic() < end:
        pass
    time.sleep(float(sys.argv[2]))
"""
Workload = Callable[[System], int]  # makes requests, and returns how many tokens they counted for


@contextmanager
def neighbours(count: int, busy: float = 1, asleep: float = 0) -> Iterator[None]:
    command = [sys.executable, "-c", NEIGHBOUR, str(busy), str(asleep)]
    with ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen(command))
            stack.callback(process.kill)
        yield


def workloads(prose: Ids) -> dict[str, Workload]:
    """The shapes of benchmarks.run. `long` counts the prompt's tokens, and the others new ones."""

    def single(system: System) -> int:
        return len(system.stream(prose[:64], 64))

    def batch(system: System) -> int:
        system.batch([prose[100 * row :][:64] for row in range(16)], 64)
        return 16 * 64

    def long(system: System) -> int:
        system.stream(prose[:1024], 1)
        return 1024

    return {"single": single, "batch": batch, "long": long}


def rate(workload: Workload, seconds: float, system: System) -> float:
    """Tokens a second. The time that the model takes to adapt is included."""
    start = time.perf_counter()
    tokens = 0
    while time.perf_counter() - start < seconds:
        tokens += workload(system)
    return tokens / (time.perf_counter() - start)


def one_round(
    measure: Callable[[System], float], model: System, twin: System, one_thread: System
) -> Iterator[tuple[str, float, float]]:
    """Each situation, with its rate and its fair share of the cores."""
    yield "alone", measure(model), 1
    yield "alone, OMP_NUM_THREADS=1", measure(one_thread), 1 / THREADS
    beside_one = max(1 / 2, 1 - 1 / THREADS)
    with neighbours(1):
        yield "1 busy process", measure(model), beside_one
    yield "right after it ends", measure(model), 1
    with neighbours(THREADS):
        yield "a busy process for each core", measure(model), 1 / (THREADS + 1)
    with neighbours(1, busy=0.3, asleep=0.3):
        yield "1 process, busy half the time", measure(model), (1 + beside_one) / 2
    with ThreadPoolExecutor(2) as pool:
        yield "the slower of two models", min(pool.map(measure, (model, twin))), 1 / 2


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.neighbours", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--workloads", nargs="+", choices=[*workloads([])], default=["single"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4, help="the least for each figure")
    args = parser.parse_args()
    prose = AutoTokenizer.from_pretrained(args.model).encode(PROSE, verbose=False)
    serve = partial(systems.ours, args.model, *PLAIN, f"--precision={args.precision}")
    with ExitStack() as stack:
        model = stack.enter_context(serve())
        twin = stack.enter_context(serve())
        with patch.dict(os.environ, OMP_NUM_THREADS="1"):
            one_thread = stack.enter_context(serve())
        for name in args.workloads:
            measure = partial(rate, workloads(prose)[name], args.seconds)
            rates, kept = defaultdict(list), defaultdict(list)
            for _ in range(args.rounds):
                for situation, found, share in one_round(measure, model, twin, one_thread):
                    rates[situation].append(found)
                    kept[situation].append(found / (share * rates["alone"][-1]))
            print(f"\n{f'{name}, {args.precision}':34}{'tokens/s':28}over the fair share")
            for situation, values in rates.items():
                print(f"  {situation:32}{spread(values):28}{spread(kept[situation])}", flush=True)


if __name__ == "__main__":
    main()
