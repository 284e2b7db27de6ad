"""Finds the fast paths that a load has lost.

It reads the log, which a served model and a bare engine both have. The count of fallbacks alone
would miss weights that were offloaded, and graphs or kernels that were never tried.
"""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from typing import Any

from triton_lm.api.settings import Settings
from triton_lm.frontend.engine import Engine, open_engine
from triton_lm.kernels.table import Kernels

from .reference import DEVICE

_LOSS = re.compile("serving without|graphs are off")
_PLACEMENT = re.compile(r"placement (\S+),")


def placements(messages: list[str]) -> list[str]:
    """Where the weights went, for each load."""
    return [match[1] for match in map(_PLACEMENT.search, messages) if match]


def losses(messages: list[str]) -> list[str]:
    lost = [message for message in messages if _LOSS.search(message)]
    places = placements(messages)
    if not places:
        lost.append("the log does not say where the weights are")
    for place in places:
        if not re.fullmatch(rf"{DEVICE}(:\d+)?", place):
            lost.append(f"the weights are on {place}")
    return lost


@contextmanager
def watched_engine(settings: Settings) -> Iterator[tuple[Engine, list[str]]]:
    """A bare engine, and what its load has lost."""
    logger = logging.getLogger("triton_lm")
    handler = BufferingHandler(capacity=1 << 20)
    logger.addHandler(handler)
    try:
        with open_engine(settings) as engine:
            messages = [record.getMessage() for record in handler.buffer]
            lost = engine.core.executor.info.fallbacks + losses(messages)
            yield engine, list(dict.fromkeys(lost))
    finally:
        logger.removeHandler(handler)


def in_use(engine: Any) -> str:
    runner = engine.core.executor.runner
    table = vars(runner.loaded.kernels)
    kernels = sum(kernel is not getattr(Kernels, name) for name, kernel in table.items())
    limits = [str(graphs.buckets[-1]) for graphs in runner.graphs.values()]
    graphs = f"to {' and '.join(limits)}" if limits else "off"
    return f"{runner.name}, {kernels} kernels, graphs {graphs}"
