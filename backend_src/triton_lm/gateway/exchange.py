"""One request's way through the gateway, whichever route it came by."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine
from contextlib import aclosing
from functools import partial
from typing import Any

from fastapi import Request as Http
from fastapi.responses import JSONResponse, Response, StreamingResponse

from ..api.errors import RequestError
from ..api.images import MAX_BODY_BYTES, text_size
from ..api.output import Update
from ..api.rules import MAX_JSON_BYTES, json_object
from ..concurrency import off_loop
from ..contracts.translation import Ask
from .catalog import Catalog, Served, find_model, served_models
from .errors import CLIENT_GONE, Refusal
from .graphs.call import GraphCall
from .mailbox import KEEP_ALIVE_SECONDS
from .protocols.base import Body, Reply
from .store import presented_key

Updates = AsyncGenerator[Update | None, None]

_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


async def exchange(http: Http, kind: type[Body]) -> Response:
    """FastAPI would read a body of any size on the event loop, so we read it ourselves."""
    catalog: Catalog = http.app.state.catalog
    parts, size = await _read_body(http)
    body = await off_loop(partial(_parse_body, kind, parts), size)
    size += body.recall(http.app.state.store, presented_key(http.headers))
    ask = await off_loop(body.ask, size)
    if engine := http.path_params.get("engine"):
        model = await find_model(catalog, engine, "generate", any_name=True)
        await _require_agreement(catalog, model, body.model)
    else:
        any_name = kind.takes_any_model or body.model.startswith(kind.vendor_prefixes)
        model = await find_model(catalog, body.model, "generate", any_name)
    ask.names["lora_name"] = "model"
    for request in ask.requests:
        request.lora_name = model.lora
        request.stream_calls = request.stream and bool(request.tools)
    if model.is_graph:
        updates = GraphCall(http.app.state.triton, model, ask, body.unasked()).updates(size)
    else:
        updates = http.app.state.engines.generate(model.engine, ask.requests, size)
    return await _while_connected(http, _answer(ask, body.reply(ask, model.name), updates))


async def _require_agreement(catalog: Catalog, in_path: Served, in_body: str) -> None:
    """Clients that name a model in the path may name one in the body as well."""
    if in_body in ("", in_path.name, in_path.full_name):
        return
    models = await served_models(catalog, fresh=True)
    names_another = any(in_body == model.name for model in models)
    has_loras = any(model.lora and model.engine == in_path.engine for model in models)
    if names_another or has_loras:
        named = await find_model(catalog, in_body)
        problem = f"{named.name} contradicts {in_path.name} in the path; name one model"
        raise Refusal(400, f"model: {problem}", "model")


async def _read_body(http: Http) -> tuple[list[bytes], int]:
    """Its parts, and its size. Joining many megabytes is no work for the event loop."""
    parts = []
    size = 0
    async for part in http.stream():
        parts.append(part)
        size += len(part)
        if size > MAX_BODY_BYTES:
            raise Refusal(413, f"the body is larger than the limit of {MAX_BODY_BYTES} bytes")
    return parts, size


def _parse_body(kind: type[Body], parts: list[bytes]) -> Body:
    data = b"".join(parts)
    parts.clear()  # the caller would keep them until the answer
    if text_size(data) > MAX_JSON_BYTES:
        problem = f"is larger than the limit of {MAX_JSON_BYTES} bytes"
        raise Refusal(413, f"the body, without its images, {problem}")
    return kind.read(json_object("body", data, MAX_BODY_BYTES))


async def _while_connected(http: Http, answer: Coroutine[Any, Any, Response]) -> Response:
    work = asyncio.ensure_future(answer)
    gone = asyncio.ensure_future(http.receive())
    try:  # the body has been read, so the next message can only be a disconnect
        await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
        return work.result() if work.done() else Response(status_code=CLIENT_GONE)
    finally:
        work.cancel()
        gone.cancel()


async def _answer(ask: Ask, reply: Reply, updates: Updates) -> Response:
    try:
        if ask.requests[0].stream:
            start = time.monotonic()
            # A refusal can still set the status, unless it comes after the first keep-alive is due.
            first = await anext(updates)
            events = _events(ask, reply, first, updates, silent_since=start)
            return StreamingResponse(events, media_type="text/event-stream", headers=_UNBUFFERED)
        (update,) = [update async for update in updates if update]
    except RequestError as error:
        raise error.renamed(ask.names) from None
    return await off_loop(lambda: JSONResponse(reply.whole(update)), update.size())


async def _events(
    ask: Ask, reply: Reply, update: Update | None, updates: Updates, silent_since: float
) -> AsyncIterator[str]:
    failure = None
    async with aclosing(updates):
        try:
            while True:
                events = ""  # also for an update whose text is held back
                if update:
                    events = await off_loop(partial(reply.events, update), update.size())
                if events or time.monotonic() - silent_since >= KEEP_ALIVE_SECONDS:
                    yield events or reply.keep_alive()
                    silent_since = time.monotonic()
                if update and update.final:
                    break
                update = await anext(updates)
        except RequestError as error:
            failure = Refusal.of(error.renamed(ask.names))
    yield reply.last_event(failure)
