"""What every route does with its client: reads the body, and notices a disconnect."""

import asyncio
from collections.abc import Coroutine
from functools import partial
from typing import Any

from fastapi import Request as Http
from fastapi.responses import Response

from ..api.images import MAX_BODY_BYTES, text_size
from ..api.rules import MAX_JSON_BYTES, json_object
from ..concurrency import off_loop
from .errors import CLIENT_GONE, Refusal
from .protocols.base import B


async def read_body(http: Http, kind: type[B]) -> tuple[B, int]:
    """With its size. FastAPI would read a body of any size, and on the event loop."""
    parts, size = await _read_parts(http)
    return await off_loop(partial(_parse_body, kind, parts), size), size


async def _read_parts(http: Http) -> tuple[list[bytes], int]:
    """Its parts, and its size. Joining many megabytes is no work for the event loop."""
    parts = []
    size = 0
    async for part in http.stream():
        parts.append(part)
        size += len(part)
        if size > MAX_BODY_BYTES:
            raise Refusal(413, f"the body is larger than the limit of {MAX_BODY_BYTES} bytes")
    return parts, size


def _parse_body(kind: type[B], parts: list[bytes]) -> B:
    data = b"".join(parts)
    parts.clear()  # the caller would keep them until the answer
    if text_size(data) > MAX_JSON_BYTES:
        problem = f"is larger than the limit of {MAX_JSON_BYTES} bytes"
        raise Refusal(413, f"the body, without its images, {problem}")
    return kind.read(json_object("body", data, MAX_BODY_BYTES))


async def while_connected(http: Http, answer: Coroutine[Any, Any, Response]) -> Response:
    work = asyncio.ensure_future(answer)
    gone = asyncio.ensure_future(http.receive())
    try:  # the body has been read, so the next message can only be a disconnect
        await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
        return work.result() if work.done() else Response(status_code=CLIENT_GONE)
    finally:
        work.cancel()
        gone.cancel()
