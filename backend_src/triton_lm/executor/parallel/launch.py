"""Starts followers as processes of their own. No torch."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from ...api.settings import Settings
from ...processes import python_executable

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
    path = os.pathsep.join([str(runtime), *filter(None, sys.path)])
    task = json.dumps([settings.to_parameters(), model_dir, member, os.getpid()])
    return subprocess.Popen(
        [python_executable(), "-B", "-c", _PROGRAM, task],
        env={**os.environ, "PYTHONPATH": path},
        stdin=subprocess.DEVNULL,
    )
