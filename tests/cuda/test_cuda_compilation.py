"""Every CUDA kernel compiles for each generation of GPU, which needs no GPU."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.support.tiny import ROOT

pytestmark = pytest.mark.kernel
SOURCE = "".join(f.read_text("utf-8") for f in ROOT.glob("backend_src/*/kernels/cuda/*.py"))
SHARED_KB = {"75": 64, "80": 163, "86": 99, "90": 227, "100": 227}


@pytest.fixture(scope="module")
def compiled():
    """ptxas's optimizer takes much of the time, and has no say in the shared memory."""
    environment = {**os.environ, "TRITON_INTERPRET": "0", "DISABLE_PTXAS_OPT": "1"}
    command = [sys.executable, "-m", "tests.support.compile_kernels", *SHARED_KB]
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.parametrize(("arch", "limit"), SHARED_KB.items())
def test_it_compiles_within_each_cards_shared_memory(compiled, arch, limit):
    shared = compiled[arch]
    kernels = re.findall(r"def (\w+)\([^)]*, *\s*PDL: tl.constexpr", SOURCE)
    assert {name for name, _ in shared} == set(kernels)
    assert max(size for _, size in shared) <= limit * 1024, shared
