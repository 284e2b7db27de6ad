"""Soaks a real Triton and its gateway on loopback, with a tiny model of each kind.

Each request must have one ending, each answer must equal its solo run, and memory must stay flat.
"""

import argparse
import math
import os
import shutil
from pathlib import Path
from tempfile import mkdtemp

import uvloop

from tests.support.reloading import MODES
from tests.support.server import serving
from triton_lm.processes import calm_the_collector

from .cases import Cases
from .models import stamp_all
from .processes import running_gateway
from .run import Soak


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.mixed_soak", description=__doc__)
    parser.add_argument("--requests", type=int, default=200_000)
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop sending after these")
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--reloads", type=int, default=3, help="beside that of the killed engine")
    options = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # or the engines spin on each other
    os.environ.setdefault("TRITON_LM_START_CACHE", "off")  # these checkpoints never come again
    folder = Path(mkdtemp(prefix="soak-"))
    print(f"The models and the logs are in {folder}, which stays if the soak fails.", flush=True)
    repository = folder / "repository"
    stamps = stamp_all(repository)
    with (
        serving(repository, *MODES["explicit"]) as server,
        running_gateway(server, folder) as (url, gateway),
    ):
        soak = Soak(server, gateway, stamps, Cases(server, url), options)
        calm_the_collector()
        uvloop.run(soak.run())
    for log in folder.glob("*.log"):
        if count := log.read_text(errors="replace").count("Traceback (most recent call last)"):
            soak.problems[f"a traceback in {log}"] = count
    for problem, count in soak.problems.most_common():
        print(f"FAILED {count:,} times: {problem}")
    if soak.problems:
        raise SystemExit(1)
    print("passed")
    shutil.rmtree(folder)


main()
