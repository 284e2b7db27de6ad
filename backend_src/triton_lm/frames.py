"""Messages on a socket between our processes. Each has its length before it."""

import asyncio
from typing import BinaryIO

_LENGTH_BYTES = 8


def frame(message: bytes) -> bytes:
    return frame_header(len(message)) + message


def frame_header(length: int) -> bytes:
    return length.to_bytes(_LENGTH_BYTES, "little")


def read_frame(stream: BinaryIO) -> bytes | None:
    """None once the other side has gone."""
    header = stream.read(_LENGTH_BYTES)
    length = int.from_bytes(header, "little")
    message = stream.read(length)
    return message if header and len(message) == length else None


async def next_frame(stream: asyncio.StreamReader) -> bytes | None:
    """The same, on an event loop."""
    try:
        header = await stream.readexactly(_LENGTH_BYTES)
        return await stream.readexactly(int.from_bytes(header, "little"))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None
