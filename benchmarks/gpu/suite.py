"""Runs the tests that use a GPU where there is one."""

import importlib.util
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator

from triton_lm.devices.machine import cpu_limit

from .machine import ROOT
from .report import Row

TESTS = [
    "tests/cuda",
    "tests/engine/test_loop.py",
    "tests/engine/test_overlap.py",
    "tests/engine/test_architectures.py",
    "--ignore=tests/cuda/test_cuda_compilation.py",  # these two need no GPU
    "--ignore=tests/cuda/test_meta_device.py",
]
COLUMNS = {"found": "0"}


def run_tests(seconds: float, may_be_cut: bool) -> Iterator[Row]:
    yield _pytest(TESTS, seconds, may_be_cut)


def _pytest(arguments: list[str], seconds: float, may_be_cut: bool) -> Row:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=line", "--color=no", *arguments]
    if importlib.util.find_spec("xdist"):  # most of their time goes to compiling kernels
        command.append(f"--numprocesses={min(12, cpu_limit())}")
    with subprocess.Popen(
        command,
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as pytest:
        try:
            lines = pytest.communicate(timeout=seconds)[0].strip().splitlines()
        except subprocess.TimeoutExpired:
            os.killpg(pytest.pid, signal.SIGKILL)
            return _unfinished(pytest.communicate()[0], may_be_cut)
        except KeyboardInterrupt:
            os.killpg(pytest.pid, signal.SIGKILL)
            raise
    if pytest.returncode:
        return Row("tests", problems=["\n".join(["pytest said:", *lines[-40:]])])
    return Row("tests", {"found": lines[-1]})


def _unfinished(output: str, may_be_cut: bool) -> Row:
    """From pytest's line of progress, which has a character for each test."""
    marks = "".join(re.findall(r"^([.sxXFE]+)(?: +\[ *\d+%\])?$", output, re.MULTILINE))
    failures = marks.count("F") + marks.count("E")
    state = f"out of time after {marks.count('.')} passed and {failures} failed"
    if failures or not may_be_cut:
        return Row("tests", problems=[state])
    return Row("tests", missing=state)
