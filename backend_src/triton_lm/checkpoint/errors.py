"""Words the failures of the libraries that read a checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..api.errors import SetupError, first_line


@contextmanager
def explained(part: str) -> Iterator[None]:
    """Turn any failure into one line that names this part of the checkpoint."""
    try:
        yield
    except Exception as error:
        if "trust_remote_code" in str(error):
            problem = "it needs code of its own; read that code, then use --trust-remote-code"
        else:
            problem = first_line(error)
        raise SetupError(f"cannot load the checkpoint's {part}: {problem}") from error
