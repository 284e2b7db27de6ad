"""A server's way from the images of a call to processed ones: fetch, check, wait, process."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from ..api.images import check_amount
from ..api.request import Request
from ..concurrency import off_loop
from .cache import ImageCache
from .checks import FIELD, MAX_PROCESSED_BYTES, File, Tally, checked_files, no_images
from .fetch import fetch_image
from .processed import ProcessedImage
from .worker import ImageWorker

MAX_BYTES_IN_FLIGHT = 1 << 30


@dataclass(eq=False)
class Room:
    """What one call's pixels take, from their processing until the engine has encoded them."""

    freed: asyncio.Event
    num_bytes: int = 0

    def free(self) -> None:
        if self.num_bytes:
            self.num_bytes = 0
            self.freed.set()


class ImageIntake:
    """Calls take turns, and wait only for the room of those whose turn is over, so none is stuck.

    In flight are at most `max_bytes`, and the images of one call.
    """

    def __init__(
        self,
        worker: ImageWorker,
        cache: ImageCache,
        refusal: str,
        hosts: str,
        max_bytes: int = MAX_BYTES_IN_FLIGHT,
    ) -> None:
        """`refusal` is why the model takes no images, or empty."""
        self._worker = worker
        self._refusal = refusal
        self._hosts = hosts
        self._max_bytes = max_bytes
        self._cache = cache
        self._turn = asyncio.Lock()
        self._rooms: set[Room] = set()
        self._freed = asyncio.Event()

    @contextmanager
    def room(self) -> Iterator[Room]:
        room = Room(self._freed)
        self._rooms.add(room)
        try:
            yield room
        finally:
            self._rooms.remove(room)
            room.free()

    async def process(
        self, requests: Sequence[Request], context: int, room: Room
    ) -> list[list[ProcessedImage]]:
        """The images of each row."""
        if not any(request.images for request in requests):
            return [[] for _ in requests]
        if self._refusal:
            raise no_images(self._refusal)
        files = await self._files(requests)
        rows = []
        async with self._turn:
            while sum(other.num_bytes for other in self._rooms) >= self._max_bytes:
                self._freed.clear()
                await self._freed.wait()
            for request, row in zip(requests, files, strict=True):
                tally = Tally(context, MAX_PROCESSED_BYTES - room.num_bytes)
                salt = request.cache_salt
                # All are looked up first, or each new one would push out the next that is needed.
                known = {file.digest: self._cache.get(salt, file.digest) for file in row}
                for file in row:
                    image = known[file.digest] or await self._worker.process(file)
                    known[file.digest] = image
                    self._cache.put(salt, image)
                    tally.add(request, image)
                    room.num_bytes += image.num_bytes
                rows.append(tally.images)
        return rows

    async def _files(self, requests: Sequence[Request]) -> list[list[File]]:
        """URLs are fetched one by one, so that a call stops at its limit of bytes."""
        of_call = [image for request in requests for image in request.images]
        in_hand = [image for image in of_call if isinstance(image, bytes)]
        rows = []
        for request in requests:
            row = []
            for image in request.images:
                if isinstance(image, str):
                    in_hand.append(await fetch_image(FIELD, image, self._hosts))
                    check_amount(FIELD, in_hand)
                row.append(in_hand[-1] if isinstance(image, str) else image)
            check = partial(checked_files, row)
            rows.append(await off_loop(check, sum(map(len, row))))
        return rows
