"""Every CUDA kernel compiles for each generation of GPU, which needs no GPU."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.support.tiny import ROOT
from triton_lm.kernels.cuda.launch import Gpu

pytestmark = pytest.mark.kernel
SOURCE = "".join(f.read_text("utf-8") for f in ROOT.glob("backend_src/*/kernels/cuda/*.py"))
SHARED_KB = {"75": 64, "80": 163, "86": 99, "90": 227, "100": 227}


@pytest.fixture(scope="module")
def compiled():
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "tests.support.compile_kernels", *SHARED_KB]
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.parametrize(("arch", "limit"), SHARED_KB.items())
def test_it_compiles_within_each_cards_shared_memory(compiled, arch, limit):
    variants = compiled[arch]
    kernels = re.findall(r"def (\w+)\([^)]*, *\s*PDL: tl.constexpr", SOURCE)
    lacking = set() if Gpu(int(arch), 1).has_fp8 else {"round_to_fp8_kernel"}
    assert {variant["name"] for variant in variants} == set(kernels) - lacking
    assert max(variant["shared"] for variant in variants) <= limit * 1024, variants


def products(variants):
    """The variants that call `tl.dot` on 16-bit numbers."""
    return [
        variant
        for variant in variants
        if variant["name"] in ("int8_matmul", "grouped_matmul", "paged_attention")
        if "16" in variant["dtype"]
    ]


@pytest.mark.parametrize("arch", SHARED_KB)
def test_we_know_on_which_cards_our_products_get_tensor_cores(compiled, arch):
    found = {variant["tensor_cores"] for variant in products(compiled[arch])}
    assert found == {Gpu(int(arch), 1).dot_uses_tensor_cores}


def test_products_without_tensor_cores_stay_in_registers(compiled):
    assert {variant["spilled"] for variant in products(compiled["75"])} == {0}


@pytest.mark.parametrize("arch", ["80", "86", "90"])
def test_codes_are_decoded_in_the_threads_that_multiply_them(compiled, arch):
    packed = [each for each in products(compiled[arch]) if each["name"] == "grouped_matmul"]
    assert {variant["decodes_for_tensor_cores"] for variant in packed} == {True}
