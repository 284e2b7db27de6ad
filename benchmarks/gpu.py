"""Tests and measures the engine on this machine's GPU, and prints one report.

It needs no network and no Triton server. A test or a case that fails, crashes or hangs costs its
own row, and the rest still run.
"""

import argparse
import importlib.util
import subprocess
import sys
import time
from tempfile import TemporaryDirectory

from . import gpu_cases as cases
from .isolation import Subprocess

OURS = "triton-lm"
TESTS = [
    "tests/unit/test_cuda_kernel.py",
    "tests/engine/test_loop.py",
    "tests/engine/test_overlap.py",
    *(
        f"tests/engine/test_architectures.py::test_tokens_and_log_probs_equal_transformers[{name}]"
        for name in ("codegen", "gpt2", "mixtral", "bloom")
    ),
]
# With their widths. Speeds are tokens a second.
COLUMNS = {"shape": 12, "precision": 12, "system": 21, "one": 7, "bandwidth": 9, "crowd": 7}
COLUMNS |= {"sampled": 7, "long": 7, "GiB": 5, "paths": 21, "problem": 0}


def run_tests(seconds: float) -> tuple[bool, str]:
    """Whether the tests passed, and pytest's summary."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=line", "-k", "not compiles", *TESTS]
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
    parser.add_argument("--no-tests", action="store_true", help="only measure")
    args = parser.parse_args(argv)
    deadline, child_process, passed = time.monotonic() + args.seconds, Subprocess(), True
    report = []
    if not args.no_tests:
        passed, summary = run_tests(args.seconds / 3)
        report.append(f"Tests: {summary}")
    shapes = cases.TINY if args.tiny or cases.DEVICE == "cpu" else cases.SHAPES
    systems = {OURS: tuple(cases.DTYPES), **{name: has for name, (_, has) in cases.PEERS.items()}}
    if not importlib.util.find_spec("vllm"):
        del systems["vLLM"]
    try:
        device, bf16 = child_process.call(args.seconds / 3, cases.describe_device)
    except RuntimeError as error:
        device, bf16, passed = f"The device does not work: {error}", False, False
    report += [device, _row({name: name for name in COLUMNS})]
    # Ours go first, so that it is the peers that time runs out on.
    wanted = [
        (system, shape, precision)
        for system, precisions in systems.items()
        for precision in precisions
        for shape in shapes
        if bf16 or precision != "bf16"
    ]
    with TemporaryDirectory() as scratch:
        try:
            for case in wanted:
                cells = dict(zip(("system", "shape", "precision"), case, strict=True))
                if (left := deadline - time.monotonic()) < 10:
                    report.append(_row(cells | {"problem": "skipped: out of time"}))
                    continue
                print("measuring", *case, file=sys.stderr, flush=True)
                try:
                    cells |= child_process.call(
                        min(left, args.seconds / 3), cases.measure, *case, scratch
                    )
                except RuntimeError as error:
                    cells["problem"] = f"failed: {error}"
                passed &= not (cells["system"] == OURS and cells.get("problem"))
                report.append(_row(cells))
                if cells["system"] == "vLLM":  # it keeps the GPU's memory
                    child_process.stop()
        finally:
            child_process.stop()
            print(*report, sep="\n")
    return int(not passed)


if __name__ == "__main__":
    raise SystemExit(main())
