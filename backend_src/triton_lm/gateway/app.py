"""The routes. They translate and nothing more: templates, stops and limits stay in the model."""

import asyncio
import json
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, FastAPI
from fastapi import Request as Http
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ..api.errors import RequestError, brief
from ..api.output import Update
from ..api.rules import MAX_JSON_BYTES, json_object, text
from ..contracts import relay
from .replies import Reply
from .requests import Ask, translate
from .threads import off_loop
from .triton import Triton

_GONE = 499  # nobody reads it
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class Refusal(Exception):
    def __init__(self, status: int, message: str, param: str = "", code: str | None = None) -> None:
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.status = status
        self.body = {
            "error": {"message": message, "type": kind, "param": param or None, "code": code}
        }

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        if isinstance(error, Refusal):
            return error
        if isinstance(error, HTTPException):
            return cls(error.status_code, error.detail)
        if not isinstance(error, RequestError):
            return cls(_GONE, "the client went away")
        if error.code == "UNAVAILABLE":
            return cls({"rejected": 429, "timeout": 504}.get(error.outcome, 503), str(error))
        return cls(400 if error.code == "INVALID_ARG" else 500, str(error), error.field)


def create_app(target: str, api_key: str = "") -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        app.state.triton = Triton(target)  # its channel belongs to the running event loop
        yield
        await app.state.triton.close()

    async def authorize(http: Http) -> None:
        scheme, _, key = http.headers.get("authorization", "").partition(" ")
        right = secrets.compare_digest(key.encode("latin-1"), api_key.encode())
        if api_key and not (right and scheme.lower() == "bearer"):
            raise Refusal(401, "send the API key as a Bearer token", code="invalid_api_key")

    async def refuse(http: Http, error: Exception) -> Response:
        refusal = Refusal.of(error)
        return Response(json.dumps(refusal.body), refusal.status, media_type="application/json")

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    for kind in (Refusal, RequestError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, refuse)
    app.include_router(_v1, dependencies=[Depends(authorize)])
    app.get("/health")(_health)
    return app


async def _health(http: Http) -> dict[str, str]:
    triton: Triton = http.app.state.triton
    for model in await _served(triton, fresh=True):
        await triton.check(model)
    return {"status": "ok"}


_v1 = APIRouter(prefix="/v1")


def _card(model: str) -> dict[str, Any]:
    return {"id": model, "object": "model", "created": 0, "owned_by": "triton-lm"}


@_v1.get("/models")
async def _models(http: Http) -> dict[str, Any]:
    models = await http.app.state.triton.models(fresh=True)
    return {"object": "list", "data": [_card(model) for model in models]}


@_v1.get("/models/{name}")
async def _model(http: Http, name: str) -> dict[str, Any]:
    return _card(await _find(http.app.state.triton, name))


@_v1.post("/completions")
async def _completions(http: Http) -> Response:
    return await _complete(http, chat=False)


@_v1.post("/engines/{engine}/completions")
async def _engine_completions(http: Http, engine: str) -> Response:
    return await _complete(http, chat=False, engine=engine)


@_v1.post("/chat/completions")
async def _chat_completions(http: Http) -> Response:
    return await _complete(http, chat=True)


async def _served(triton: Triton, fresh: bool) -> list[str]:
    if not (models := await triton.models(fresh)):
        raise Refusal(503, "Triton has no triton-lm model loaded")
    return models


async def _find(triton: Triton, name: str | None, any_name: bool = False) -> str:
    for fresh in (False, True):
        models = await _served(triton, fresh)
        if name is not None and name in models:
            return name
        if len(models) == 1 and (name is None or any_name):
            return models[0]
    served = f"the served models are {', '.join(models)}"
    if name is None:
        raise Refusal(400, f"model: is required; {served}", "model")
    raise Refusal(404, f"model: {brief(name)} does not exist; {served}", "model", "model_not_found")


async def _read_body(http: Http) -> bytes:
    data = bytearray()
    async for part in http.stream():
        data += part
        if len(data) > MAX_JSON_BYTES:
            raise Refusal(413, f"the body is larger than the limit of {MAX_JSON_BYTES} bytes")
    return bytes(data)


def _parse(data: bytes, chat: bool) -> tuple[Ask, str | None, bytes]:
    """What the body asks, the model that it names, and the call for that model's engine."""
    body = json_object("body", data)
    ask = translate(body, chat)
    name = None if body.get("model") is None else text(256)("model", body["model"])
    try:
        return ask, name, relay.pack_call("", ask.requests)
    except RequestError as error:
        raise error.renamed(ask.names) from None


async def _complete(http: Http, chat: bool, engine: str | None = None) -> Response:
    triton: Triton = http.app.state.triton
    data = await _read_body(http)
    ask, name, call = await off_loop(partial(_parse, data, chat), len(data))
    model = await _find(triton, engine or name, any_name=engine is not None)
    return await _while_connected(http, _answer(ask, model, triton.generate(model, call)))


async def _while_connected(http: Http, answer: Coroutine[Any, Any, Response]) -> Response:
    work, gone = asyncio.ensure_future(answer), asyncio.ensure_future(http.receive())
    try:  # the body has been read, so the next message can only be a disconnect
        await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
        return work.result() if work.done() else Response(status_code=_GONE)
    finally:
        work.cancel()
        gone.cancel()


async def _answer(ask: Ask, model: str, updates: AsyncGenerator[Update | None, None]) -> Response:
    reply = Reply(ask, model)
    try:
        if ask.requests[0].stream:
            first = await anext(updates)  # a refusal comes first, and can still set the status
            events = _events(ask, reply, first, updates)
            return StreamingResponse(events, media_type="text/event-stream", headers=_UNBUFFERED)
        (update,) = [update async for update in updates if update]
    except RequestError as error:
        raise error.renamed(ask.names) from None
    return await off_loop(lambda: JSONResponse(reply.whole(update)), update.size())


_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def _as_events(reply: Reply, update: Update) -> str:
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in reply.chunks(update))


async def _events(
    ask: Ask, reply: Reply, update: Update | None, updates: AsyncGenerator[Update | None, None]
) -> AsyncIterator[str]:
    async with aclosing(updates):
        try:
            while True:
                if update:
                    yield await off_loop(partial(_as_events, reply, update), update.size())
                if update and update.final:
                    break
                update = await anext(updates)
        except RequestError as error:
            yield f"data: {json.dumps(Refusal.of(error.renamed(ask.names)).body)}\n\n"
    yield "data: [DONE]\n\n"
