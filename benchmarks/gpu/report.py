"""Tests and measures the engine on this machine's GPU, and prints one report.

It needs no network and no Triton server. A test or a case that fails, crashes or hangs costs its
own row, and the rest still run.
"""

import argparse
import importlib.util
import re
import subprocess
import sys
import time
from tempfile import TemporaryDirectory

from triton_lm.model.machine import cpu_limit

from ..isolation import Subprocess
from .checkpoints import DEVICE, DTYPES, SHAPES, TINY
from .rows import OURS, describe_device, measure
from .systems import PEERS

TESTS = [
    "tests/cuda",
    "tests/engine/test_loop.py",
    "tests/engine/test_overlap.py",
    "tests/engine/test_architectures.py",
    "--ignore=tests/cuda/test_cuda_compilation.py",  # these two need no GPU
    "--ignore=tests/cuda/test_meta_device.py",
]
# With their widths. docs/performance.md explains each.
COLUMNS = {"shape": 12, "precision": 12, "system": 21, "one": 6, "bandwidth": 9, "64": 6, "256": 6}
COLUMNS |= {"sampled": 7, "arrivals": 8, "long": 6, "error": 6, "GiB": 5, "load": 4}
COLUMNS |= {"paths": 40, "problem": 0}


def run_tests(seconds: float) -> tuple[bool, str]:
    """Whether the tests passed, and pytest's summary."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=line", *TESTS]
    if importlib.util.find_spec("xdist"):  # most of their time goes to compiling kernels
        command.append(f"--numprocesses={min(12, cpu_limit())}")
    try:
        result = subprocess.run(command, capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired as expired:
        return False, f"stopped after {seconds:.0f} s\n{(expired.stdout or b'').decode()}"
    lines = (result.stdout + result.stderr).decode().strip().splitlines()
    return not result.returncode, "\n".join(lines[-40 if result.returncode else -1 :])


def _row(cells: dict[str, str]) -> str:
    return "  ".join(cells.get(name, "").ljust(width) for name, width in COLUMNS.items()).rstrip()


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="tiny shapes, as without a GPU")
    parser.add_argument("--seconds", type=float, default=540, help="the time for everything")
    parser.add_argument(
        "--only",
        type=re.compile,
        default="",
        help="a regular expression that picks rows, as in 'llama-8b (fp16|int8) triton-lm'",
    )
    parser.add_argument("--no-tests", action="store_true", help="only measure")
    args = parser.parse_args(argv)
    deadline, child_process, passed = time.monotonic() + args.seconds, Subprocess(), True
    report = []
    if not args.no_tests:
        passed, summary = run_tests(args.seconds / 3)
        report.append(f"Tests: {summary}")
    shapes = TINY if args.tiny or DEVICE == "cpu" else SHAPES
    systems = {OURS: tuple(DTYPES), **{name: has for name, (_, has) in PEERS.items()}}
    if not importlib.util.find_spec("vllm"):
        del systems["vLLM"]
    try:
        device, bf16 = child_process.call(args.seconds / 3, describe_device)
    except RuntimeError as error:
        device, bf16, passed = f"The device does not work: {error}", False, False
    report += [device, _row({name: name for name in COLUMNS})]
    # If time runs out, it does so on the later shapes.
    wanted = [
        (shape, precision, system)
        for shape in shapes
        for system, precisions in systems.items()
        for precision in precisions
        if (bf16 or precision != "bf16") and args.only.search(f"{shape} {precision} {system}")
    ]
    with TemporaryDirectory() as scratch:
        try:
            for case in wanted:
                cells = dict(zip(COLUMNS, case, strict=False))
                if (left := deadline - time.monotonic()) < 10:
                    report.append(_row(cells | {"problem": "skipped: out of time"}))
                    continue
                print("measuring", *case, file=sys.stderr, flush=True)
                try:
                    cells |= child_process.call(
                        min(left, args.seconds / 3), measure, *case, scratch
                    )
                except RuntimeError as error:
                    cells["problem"] = f"failed: {error}"
                passed &= not (cells["system"] == OURS and cells.get("problem"))
                report.append(_row(cells))
                print(report[-1], file=sys.stderr, flush=True)  # in case the run is killed
                if cells["system"] == "vLLM":  # it keeps the GPU's memory
                    child_process.stop()
        finally:
            child_process.stop()
            print(*report, sep="\n")
    return int(not passed)
