"""A machine that cannot build the CUDA kernels gets one error. The real compiler runs here."""

import ctypes
import re
import subprocess
import sysconfig
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from triton.backends.nvidia import driver

from tests.support.cuda import DEVICE
from tests.support.server import serving
from tests.support.tiny import ROOT
from triton_lm.api.errors import SetupError
from triton_lm.kernels import table
from triton_lm.kernels.cuda.toolchain import require_toolchain

PYTHON = f"python{sysconfig.get_python_version()}"
MODEL = f"""
import ctypes, os, sys, torch
sys.path.insert(0, {str(ROOT / "backend_src")!r})
from triton_lm.kernels.cuda.toolchain import require_toolchain

class TritonPythonModel:
    def initialize(self, args):
        ctypes.CDLL(os.environ["TRITON_LIBCUDA_PATH"] + "/libcuda.so.1")
        torch.cuda.get_device_capability = lambda gpu: (7, 5)
        require_toolchain([0])

    def execute(self, requests):
        raise NotImplementedError
"""
CONFIG = """
backend: "python"
input { name: "x" data_type: TYPE_INT32 dims: 1 }
output { name: "y" data_type: TYPE_INT32 dims: 1 }
instance_group { kind: KIND_CPU }
"""


@pytest.fixture(scope="module")
def libcuda_folder(tmp_path_factory):
    """Without a GPU, a library that has the names which the launcher links to. None is called."""
    if DEVICE == "cuda":
        return driver.libcuda_dirs()[0]
    folder = tmp_path_factory.mktemp("driver")
    header = Path(driver.include_dirs[0], "cuda.h").read_text("utf-8")
    names = set(re.findall(r"\bcu[A-Z]\w+", header))
    source = "".join(f"char {name};" for name in names)
    command = ["gcc", "-xc", "-", "-shared", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, cwd=folder, check=True)
    return str(folder)


@pytest.fixture
def cache(libcuda_folder, tmp_path, monkeypatch):
    """A machine with a T4 and all that it needs. Yields its cache of kernels, which is empty."""
    ctypes.CDLL(f"{libcuda_folder}/libcuda.so.1")  # as torch has by then
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", libcuda_folder)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: (7, 5))
    # Other tests keep their own launcher and their own idea of where the driver is.
    fresh = object.__new__(driver.CudaUtils)
    monkeypatch.setattr(driver.CudaUtils, "instance", fresh, raising=False)
    with patch.dict(vars(driver)):
        driver.libcuda_dirs = driver.libcuda_dirs.__wrapped__
        driver.library_dirs = driver.library_dirs.__wrapped__
        yield tmp_path / "cache"


def remove_headers(monkeypatch, folder):
    monkeypatch.setitem(sysconfig.get_config_vars(), "installed_base", str(folder))


def refusal():
    with pytest.raises(SetupError, match="or use --eager") as caught:
        require_toolchain([0])
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_missing_headers_name_their_package_and_nothing_else(cache, tmp_path, monkeypatch):
    remove_headers(monkeypatch, tmp_path)
    message = refusal()
    assert f"has no Python.h, so install the package {PYTHON}-dev" in message
    assert message.count(", so ") == 1


def test_all_that_is_missing_is_named_at_once(cache, tmp_path, monkeypatch):
    remove_headers(monkeypatch, tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", str(tmp_path))
    cache.touch()  # a file in the folder's place stops even root
    message = refusal()
    for remedy in ("package gcc", f"{PYTHON}-dev", "TRITON_LIBCUDA_PATH", "TRITON_CACHE_DIR"):
        assert remedy in message


@pytest.mark.parametrize(
    ("compiler", "expected"),
    [("ccache gcc", "CC is 'ccache gcc', which is no program"), ("false", "package libc6-dev")],
)
def test_a_compiler_that_does_not_work(cache, monkeypatch, compiler, expected):
    monkeypatch.setenv("CC", compiler)
    assert expected in refusal()


def test_a_missing_triton_package(cache):
    with patch.dict("sys.modules", triton=None):
        assert "install the Python package triton" in refusal()


def test_a_launcher_in_the_cache_needs_no_compiler_or_headers(cache, tmp_path, monkeypatch):
    require_toolchain([0])
    assert list(cache.glob("*/cuda_utils*.so"))
    remove_headers(monkeypatch, tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    require_toolchain([0])


def test_a_card_too_old_for_the_kernels_needs_nothing_and_gets_none(cache, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: (6, 1))
    require_toolchain([0])
    assert not cache.exists()
    assert table.fastest_on_cuda(torch.device("cuda", 0), torch.float16, "fp32") == {}


def test_the_load_stops_before_it_reads_weights(cache, tiny, tmp_path, start_engine, monkeypatch):
    remove_headers(monkeypatch, tmp_path)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr("triton_lm.loading.loader.start_cuda", lambda gpu: None)

    def lease(*arguments):
        raise SetupError("it asked for memory for the weights")

    monkeypatch.setattr("triton_lm.executor.startup.build.Lease", lease)
    with pytest.raises(SetupError, match=r"no Python\.h"):
        start_engine(tiny)
    with pytest.raises(SetupError, match="it asked for memory"):
        start_engine(tiny, eager=True)


@pytest.mark.skipif(DEVICE == "cuda", reason="there, any model that Triton serves shows it")
def test_the_python_inside_tritons_stub_finds_its_headers(cache):
    model = cache.with_name("repository") / "m"
    (model / "1").mkdir(parents=True)
    (model / "1/model.py").write_text(MODEL)
    (model / "config.pbtxt").write_text(CONFIG)
    with serving(model.parent):
        assert list(cache.glob("*/cuda_utils*.so"))
