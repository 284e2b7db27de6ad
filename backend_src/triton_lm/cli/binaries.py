"""Finds a tritonserver, and the environment that it needs."""

import importlib.util
import os
import platform
import shutil
import sys
import sysconfig
from pathlib import Path

from ..api.errors import SetupError

_ELSEWHERE = "put a tritonserver on PATH or use the Docker image"


def tritonserver(scratch: Path) -> tuple[list[str], dict[str, str]]:
    """A command and its environment. `scratch` must outlive the server."""
    # The stub embeds Python and finds its packages through the first python3 on PATH.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    environment = {**os.environ, "PATH": path}
    if found := shutil.which("tritonserver"):
        return [found], environment

    library, version = platform.libc_ver()
    if sys.platform != "linux" or library != "glibc" or [*map(int, version.split("."))] < [2, 35]:
        have = f"{platform.system()} {library} {version}".strip()
        raise SetupError(
            f"NVIDIA's Triton wheel needs Linux with glibc 2.35, not {have}; {_ELSEWHERE}"
        )
    spec = importlib.util.find_spec("pytriton")
    if spec is None or spec.origin is None:
        raise SetupError(
            f"found no tritonserver; install triton-lm's extra [server], or {_ELSEWHERE}"
        )
    root = Path(spec.origin).parent / "tritonserver"
    python = sysconfig.get_python_version()
    stub = root / "python_backend_stubs" / python / "triton_python_backend_stub"
    if not stub.exists():
        raise SetupError(f"NVIDIA's Triton wheel has no stub for Python {python}; use 3.10 to 3.12")

    backend = scratch / "backends/python"
    backend.mkdir(parents=True)
    for file in (stub, *filter(Path.is_file, (root / "backends/python").iterdir())):
        (backend / file.name).symlink_to(file)
    folders = [root.parent.parent / "nvidia_pytriton.libs", _libpython_folder(python)]
    inherited = filter(None, [os.environ.get("LD_LIBRARY_PATH")])
    environment["LD_LIBRARY_PATH"] = os.pathsep.join([*map(str, folders), *inherited])
    return [str(root / "bin/tritonserver"), f"--backend-directory={backend.parent}"], environment


def _libpython_folder(version: str) -> Path:
    name = f"libpython{version}.so.1.0"
    libdir = Path(sysconfig.get_config_var("LIBDIR") or "/usr/lib")
    multiarch = sysconfig.get_config_var("MULTIARCH") or ""
    for folder in (libdir, libdir / multiarch, Path(sys.base_prefix, "lib")):
        if (folder / name).exists():
            return folder
    raise SetupError(
        f"Triton needs {name} and this Python has none; install the package libpython{version}, "
        "or use a Python built with --enable-shared"
    )
