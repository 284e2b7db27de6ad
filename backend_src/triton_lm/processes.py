"""Starts and tunes the Python processes that run this copy of the package."""

import gc
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path

ENGINE_PROCESS = "triton-lm-core"  # its name, as `top` shows it
# Triton imports a stamp's copy as `1.triton_lm`. Pickles use that name, so a child must too.
_IMPORT_ROOT = Path(__file__).parents[__name__.count(".")]


def python_executable() -> str:
    """Inside Triton, sys.executable need not be a Python."""
    if Path(sys.executable).name.startswith("python"):
        return sys.executable
    folder = sysconfig.get_config_var("BINDIR")
    return str(Path(folder, f"python{sysconfig.get_python_version()}"))


def command_for(main: Callable[[], object], *python_flags: str) -> list[str]:
    """The command that calls `main`, with the packages that this process has."""
    program = (
        "import importlib, sys; sys.path[:] = sys.argv[1:]; "
        f"importlib.import_module({main.__module__!r}).{main.__name__}()"
    )
    path = [str(_IMPORT_ROOT), *filter(None, sys.path)]
    # -B, because in poll mode a write into a stamp reloads its model.
    return [python_executable(), "-B", *python_flags, "-c", program, *path]


def calm_the_collector() -> None:
    """Call it once a process has loaded. What exists then is never looked at again.

    A step makes thousands of objects that are gone by the next. At Python's own threshold of 700,
    the collector would walk through them, and through every running request, again and again.
    """
    gc.freeze()
    gc.set_threshold(50_000)
