"""Starts followers as processes of their own. No torch."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

from ...api.settings import Settings

_RUNTIME = Path(__file__).parents[3]  # the folder that holds this copy of triton_lm
# The first entry of sys.path is the working directory, which could hold another copy.
_PROGRAM = "import sys; del sys.path[0]; import triton_lm.executor.parallel.follower as f; f.main()"


class Member(NamedTuple):
    """One rank's place in the group."""

    rank: int
    local_rank: int  # among the ranks on its machine, which is also the number of its GPU
    num_local: int  # how many ranks that machine runs
    host: str  # where rank 0 listens
    port: int


def start_follower(
    settings: Settings, model_dir: str, member: Member, runtime: Path = _RUNTIME
) -> subprocess.Popen[bytes]:
    # Inside Triton, sys.executable need not be a Python, but the packages are those of sys.path.
    embedded = Path(sysconfig.get_config_var("BINDIR"), f"python{sysconfig.get_python_version()}")
    python = sys.executable if Path(sys.executable).name.startswith("python") else embedded
    path = os.pathsep.join([str(runtime), *filter(None, sys.path)])
    # Without the defaults, since `runtime` may be of a release that lacks some of the settings.
    parameters = dict(settings.to_parameters().items() - Settings().to_parameters().items())
    task = json.dumps([parameters, model_dir, member, os.getpid()])
    return subprocess.Popen(
        [python, "-B", "-c", _PROGRAM, task],
        env={**os.environ, "PYTHONPATH": path},
        stdin=subprocess.DEVNULL,
    )
