"""Earlier releases' own `build`. A checkout may have no history, so each is kept as the output of

git archive COMMIT backend_src | xz -9e > tests/releases/COMMIT.tar.xz
"""

import os
import subprocess
import sys
import tarfile
from tempfile import TemporaryDirectory

from tests.support.tiny import ROOT

_ENTRY_POINTS = {"14ce080": "triton_lm.tools.cli", "dea3ff3": "triton_lm.cli.main"}


def build_with(release, repository, *arguments):
    program = f"import sys; from {_ENTRY_POINTS[release]} import main; sys.exit(main(sys.argv[1:]))"
    with TemporaryDirectory() as folder:
        with tarfile.open(ROOT / f"tests/releases/{release}.tar.xz") as archive:
            assert archive.pax_headers["comment"].startswith(release)  # git records the commit
            archive.extractall(folder, filter="data")
        subprocess.run(
            [sys.executable, "-c", program, "build", *map(str, arguments), "--output", repository],
            env={**os.environ, "PYTHONPATH": f"{folder}/backend_src"},
            cwd=folder,
            check=True,
        )
