"""Starts followers as processes of their own. No torch."""

import json
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

from ...api.settings import Settings
from ...processes import IMPORT_ROOT, command_for


class Member(NamedTuple):
    """One rank's place in the group."""

    rank: int
    local_rank: int  # among the ranks on its machine, which is also the number of its GPU
    num_local: int  # how many ranks that machine runs
    host: str  # where rank 0 listens
    port: int


def start_follower(
    settings: Settings, model_dir: str, member: Member, runtime: Path = IMPORT_ROOT
) -> subprocess.Popen[bytes]:
    command = command_for(f"{__package__}.follower", root=runtime)
    task = json.dumps([settings.to_parameters(), model_dir, member, os.getpid()])
    return subprocess.Popen([*command, task], stdin=subprocess.DEVNULL)
