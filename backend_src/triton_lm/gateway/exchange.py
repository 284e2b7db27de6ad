"""One request's way through the gateway, whichever route it came by."""

import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from functools import partial

from fastapi import Request as Http
from fastapi.responses import JSONResponse, Response, StreamingResponse

from ..api.errors import RequestError
from ..api.output import Update
from ..concurrency import off_loop
from ..contracts.translation import Ask
from .catalog import Catalog, Served, find_model, served_models
from .errors import CLIENT_GONE, Refusal
from .graphs.call import GraphCall
from .incoming import read_body, while_connected
from .mailbox import KEEP_ALIVE_SECONDS
from .observing.record import Record, current_record
from .protocols.base import Body, Reply

Updates = AsyncGenerator[Update | None, None]

_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


async def exchange(http: Http, kind: type[Body]) -> Response:
    catalog: Catalog = http.app.state.catalog
    body, size = await read_body(http, kind)
    size += body.recall(http.app.state.store, http.state.caller.key_id)
    ask = await off_loop(body.ask, size)
    if engine := http.path_params.get("engine"):
        model = await find_model(catalog, engine, "generate", any_name=True)
        await _require_agreement(catalog, model, body.model)
    else:
        any_name = kind.takes_any_model or body.model.startswith(kind.vendor_prefixes)
        model = await find_model(catalog, body.model, "generate", any_name)
    record = current_record.get()
    record.model = model.name
    ask.names["lora_name"] = "model"
    for request in ask.requests:
        request.lora_name = model.lora
        request.stream_calls = request.stream and bool(request.tools)
        request.cache_salt = http.state.caller.cache_salt(request.cache_salt)
    if model.is_graph:
        if http.state.caller.has_own_cache:
            _require_salt_input(model)
        updates = GraphCall(http.app.state.triton, model, ask, body.unasked()).updates(size)
    else:
        updates = http.app.state.engines.generate(model.engine, ask.requests, size)
    reply = body.reply(ask, model.name)
    return await while_connected(http, _answer(ask, reply, updates, record))


def _require_salt_input(graph: Served) -> None:
    if "cache_salt" not in graph.signature.inputs:
        problem = f"{graph.name} has no input cache_salt, so all keys would share cached prompts"
        remedy = "add that input to the graph, and pass it to each language model"
        raise Refusal(400, f"model: {problem}; {remedy}", "model")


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


async def _answer(ask: Ask, reply: Reply, updates: Updates, record: Record) -> Response:
    try:
        if ask.requests[0].stream:
            record.is_stream = True
            start = time.monotonic()
            # A refusal can still set the status, unless it comes after the first keep-alive is due.
            first = await anext(updates)
            record.ending = CLIENT_GONE  # unless the stream gets to its end
            events = _events(ask, reply, first, updates, record, silent_since=start)
            return StreamingResponse(events, media_type="text/event-stream", headers=_UNBUFFERED)
        (update,) = [update async for update in updates if update]
    except RequestError as error:
        raise error.renamed(ask.names) from None
    if not ask.requests[0].tokenize_only:
        record.count(update)
    return await off_loop(lambda: JSONResponse(reply.whole(update)), update.size())


async def _events(
    ask: Ask,
    reply: Reply,
    update: Update | None,
    updates: Updates,
    record: Record,
    silent_since: float,
) -> AsyncIterator[str]:
    failure = None
    async with aclosing(updates):
        try:
            while True:
                events = ""  # also for an update whose text is held back
                if update:
                    record.count(update)
                    events = await off_loop(partial(reply.events, update), update.size())
                if events or time.monotonic() - silent_since >= KEEP_ALIVE_SECONDS:
                    yield events or reply.keep_alive()
                    silent_since = time.monotonic()
                if update and update.final:
                    record.ending = 200
                    break
                update = await anext(updates)
        except RequestError as error:
            failure = record.fail(error.renamed(ask.names))
        except Exception as error:
            failure = record.fail(error)
    yield reply.last_event(failure)
