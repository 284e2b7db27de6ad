"""The Dockerfile's variables undo those of NVIDIA's base. `make image-check` builds on that too."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton

from tests.image.engines import BASE_SOURCE
from tests.support.tiny import ROOT

PIP = ["-m", "pip", "install", "--dry-run", "--no-index", "typing_extensions"]
PTXAS = ["-c", "import triton; print(triton.knobs.nvidia.ptxas.path)"]


def variables(dockerfile):
    """Those that are set before the first command runs, and so hold for the whole build."""
    text = dockerfile.read_text("utf-8").split("\nRUN ")[0]
    words = shlex.split(" ".join(re.findall(r"^ENV (.*)", text, re.M)))
    files = str(BASE_SOURCE / "files")
    return dict(word.replace("/opt/base", files).split("=", 1) for word in words)


BASE = variables(BASE_SOURCE / "Dockerfile")
IMAGE = BASE | variables(ROOT / "Dockerfile")


def python(arguments, environment):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("name", "arguments"), [("PYTHONPATH", ["-c", "pass"]), ("PIP_CONSTRAINT", PIP)]
)
def test_what_fails_in_the_base_works_in_the_image(name, arguments):
    assert python(arguments, {name: BASE[name]}).returncode == 1
    result = python(arguments, IMAGE)
    assert result.returncode == 0, result.stderr


def test_torch_loads_its_own_libraries():
    library = Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"
    result = python(["-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1])", library], IMAGE)
    assert result.returncode == 0, result.stderr


def test_the_triton_language_uses_its_own_ptxas():
    theirs = BASE["TRITON_PTXAS_PATH"]
    assert python(PTXAS, {"TRITON_PTXAS_PATH": theirs}).stdout.strip() == theirs
    assert python(PTXAS, IMAGE).stdout.startswith(str(Path(triton.__file__).parent))
