"""Keeps the parsing and writing of large bodies off the event loop, which every client shares."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from ..output import Update
from ..serving.lanes import SMALL, Lanes

T = TypeVar("T")

_lanes = Lanes()


async def off_loop(work: Callable[[], T], size: int) -> T:
    """`size` is about how many bytes the work reads or writes. Small work is done in place."""
    return work() if size <= SMALL else await asyncio.wrap_future(_lanes.submit(work, size))


def size_of(update: Update) -> int:
    """About how many bytes it becomes as JSON, if it has logprobs."""
    lists = [
        each for row in update.grid for out in row for each in (out.tokens, out.prompt) if each
    ]
    return 32 * sum(len(tokens) * (1 + len(tokens[-1].top)) for tokens in lists)
