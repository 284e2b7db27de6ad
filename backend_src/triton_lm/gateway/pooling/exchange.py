"""One request's way through the gateway, to a model that does not generate."""

from collections.abc import AsyncIterator, Iterator
from functools import partial

from fastapi import Request as Http
from fastapi.responses import Response, StreamingResponse
from msgspec.json import encode

from ...concurrency import off_loop
from ..catalog import Served, find_model
from ..incoming import read_body, while_connected
from ..observing.record import current_record
from ..triton import Triton
from .base import Listing, PoolingBody, usage
from .calls import ask

_CHUNK_BYTES = 256 << 10


async def exchange(http: Http, kind: type[PoolingBody]) -> Response:
    body, size = await read_body(http, kind)
    any_name = body.model.startswith(kind.vendor_prefixes)
    model = await find_model(http.app.state.catalog, body.model, kind.task, any_name)
    salt = http.state.caller.cache_salt()
    return await while_connected(http, _answer(http.app.state.triton, model, body, size, salt))


async def _answer(
    triton: Triton, model: Served, body: PoolingBody, size: int, salt: str
) -> Response:
    record = current_record.get()
    record.model = model.name
    results = await ask(triton, model, body, size, salt)
    record.prompt_tokens = usage(results)["prompt_tokens"]
    size += sum(array.nbytes for array in results.values())
    return await respond(body.reply(results, model.name), size)


async def respond(listing: Listing, size: int) -> Response:
    """Vectors can come to 150 MB of JSON, so a large reply is written as the client reads it."""
    chunks = _chunks(listing)
    if size <= _CHUNK_BYTES:
        whole = await off_loop(partial(b"".join, chunks), size)
        return Response(whole, media_type="application/json")

    async def written() -> AsyncIterator[bytes]:
        while chunk := await off_loop(partial(next, chunks, b""), _CHUNK_BYTES):
            yield chunk

    return StreamingResponse(written(), media_type="application/json")


def _chunks(listing: Listing) -> Iterator[bytes]:
    # The list is the last member, so the object stays open there for its items.
    chunk = bytearray(encode(listing.rest | {listing.key: []}).removesuffix(b"]}"))
    for index, item in enumerate(listing.items):
        chunk += b"," * bool(index) + encode(item)
        if len(chunk) >= _CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk + b"]}")
