"""Keeps the parsing and writing of large bodies off the event loop, which every client shares."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from ..serving.lanes import SMALL, Lanes

T = TypeVar("T")

_lanes = Lanes()


async def off_loop(work: Callable[[], T], size: int) -> T:
    """`size` is about how many bytes the work reads or writes. Small work is done in place."""
    return work() if size <= SMALL else await asyncio.wrap_future(_lanes.submit(work, size))
