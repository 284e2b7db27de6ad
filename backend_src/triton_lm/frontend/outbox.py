"""Writes messages to a socket in order, and a large one in slices between the loop's other work."""

import asyncio
import pickle
from collections import deque
from contextlib import suppress

from ..frames import frame_header

_SLICE_BYTES = 1 << 20


class _Pieces(list[memoryview]):
    """A file for pickle, which writes a large array as a view of the array's own memory."""

    def write(self, data: bytes) -> None:
        self.append(pickle.PickleBuffer(data).raw())


class Outbox:
    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self._backlog: deque[memoryview] = deque()
        self._has_backlog = asyncio.Event()

    def send(self, message: object) -> None:
        """It never waits. The message's arrays must not change afterwards."""
        pieces = _Pieces()
        pickle.dump(message, pieces, protocol=5)
        length = sum(map(len, pieces))
        pieces.insert(0, memoryview(frame_header(length)))
        if length <= _SLICE_BYTES and not self._backlog:
            self._writer.write(b"".join(pieces))
            return
        for piece in pieces:
            starts = range(0, len(piece), _SLICE_BYTES)
            self._backlog.extend(piece[start : start + _SLICE_BYTES] for start in starts)
        self._has_backlog.set()

    async def write_backlog(self) -> None:
        """Until it is cancelled, or the other side has gone."""
        with suppress(ConnectionError):
            while await self._has_backlog.wait():
                while self._backlog:
                    self._writer.write(self._backlog.popleft())
                    await self._writer.drain()
                self._has_backlog.clear()
