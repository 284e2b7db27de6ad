"""What a command tells its user beside its result."""

import sys


def note(text: str) -> None:
    print(f"triton-lm: {text}", file=sys.stderr)
