"""Stamp Triton model directories: the same command as `triton-lm build`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parent / "backend_src"))
    from triton_lm.tools.cli import main

    sys.exit(main(["build", *sys.argv[1:]]))
