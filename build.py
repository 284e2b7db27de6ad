"""Stamp Triton model directories: the same command as `triton-lm build`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parent / "backend_src"))
    try:
        from triton_lm.cli.main import main
    except ModuleNotFoundError as error:
        sys.exit(f"triton-lm: {error}; run `. .venv/bin/activate` or `pip install .` first")

    sys.exit(main(["build", *sys.argv[1:]]))
