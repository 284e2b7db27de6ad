"""The package's logger, and where a process sends its lines."""

import logging
from collections.abc import Callable

log = logging.getLogger("triton_lm")


def log_to(write: Callable[[int, str], None]) -> None:
    """From now on, give each line's level and text to `write`, and to nothing else."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            write(record.levelno, self.format(record))

    log.handlers = [Handler()]
    log.propagate = False
    log.setLevel(logging.INFO)
