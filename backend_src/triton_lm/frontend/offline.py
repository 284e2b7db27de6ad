"""Keeps an engine busy with any number of requests, for a caller that is no server."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import replace
from typing import Any, TypeVar

from ..api.errors import SetupError
from ..api.output import Update
from ..api.settings import Settings
from ..engine.messages import Load

T = TypeVar("T")

REQUEST_TIMEOUT = 86400  # the default, since nobody waits for one answer
_MAX_QUEUE = 1 << 20  # `run_all` holds requests back, so the engine need refuse none
_MAX_BYTES_IN_FLIGHT = 64 << 20


def offline_load(settings: Settings, name: str) -> Load:
    if settings.max_queue != Settings.max_queue:
        raise SetupError("max_queue does not apply without a server; drop it")
    settings = replace(settings, max_queue=_MAX_QUEUE)
    return Load(settings, model_dir="", model_name=name, in_triton=False)


async def no_stream(update: Update | None) -> None:
    """The `send` of a call that does not stream, which is never sent anything."""


async def run_all(
    items: Iterable[T],
    work: Callable[[T], Coroutine[Any, Any, None]],
    settings: Settings,
    size: Callable[[T], int] = lambda _: 0,
) -> None:
    """Items are taken as there is room: a batch that runs, and one that waits to refill it.

    The first exception cancels the rest.
    """
    sizes: dict[asyncio.Task[None], int] = {}  # in bytes, of the items in flight
    ended: asyncio.Queue[asyncio.Task[None]] = asyncio.Queue()
    num_bytes = 0
    try:
        for item in items:
            task = asyncio.create_task(work(item))
            task.add_done_callback(ended.put_nowait)
            sizes[task] = size(item)
            num_bytes += sizes[task]
            while len(sizes) >= 2 * settings.max_sequences or num_bytes > _MAX_BYTES_IN_FLIGHT:
                task = await ended.get()
                num_bytes -= sizes.pop(task)
                task.result()
        await asyncio.gather(*sizes)
    finally:
        for task in sizes:
            task.cancel()
        await asyncio.gather(*sizes, return_exceptions=True)
