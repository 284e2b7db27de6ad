"""The routes. They translate and nothing more: templates, stops and parsing stay in the model."""

import json
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from fastapi import APIRouter, Depends, FastAPI
from fastapi import Request as Http
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import Response
from pydantic.json_schema import models_json_schema

from ..tracing import exporting_spans
from . import routing
from .cards import card_routes
from .catalog import Catalog
from .engines import Engines
from .errors import Refusal
from .exchange import exchange
from .key import Keys
from .observing.access import metrics_guard
from .observing.metrics import Metrics
from .observing.middleware import ID_HEADERS, Observer
from .observing.record import EXPECTED_ERRORS, current_record
from .pooling.base import PoolingBody
from .pooling.classify import ClassifyBody
from .pooling.embeddings import EmbeddingBody
from .pooling.exchange import exchange as pooling_exchange
from .pooling.rerank import RerankBody
from .protocols.anthropic.bodies import CountTokensBody, MessageBody
from .protocols.anthropic.errors import error_body
from .protocols.base import Body
from .protocols.completions import ChatBody, CompletionBody
from .protocols.editors import FimBody, InfillBody
from .protocols.responses import ResponseBody, stored_routes
from .protocols.tokens import DetokenizeBody, TokenizeBody
from .store import Store
from .tls import Tls
from .triton import Triton

ROUTES: dict[str, type[Body | PoolingBody]] = {  # those that take a body
    "/v1/completions": CompletionBody,
    "/v1/engines/{engine}/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
    "/v1/responses": ResponseBody,
    "/v1/messages": MessageBody,
    "/v1/messages/count_tokens": CountTokensBody,
    "/v1/fim/completions": FimBody,
    "/infill": InfillBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
    "/v1/embeddings": EmbeddingBody,
    "/v1/rerank": RerankBody,
    "/v2/rerank": RerankBody,
    "/classify": ClassifyBody,
}
_SCHEMA_PATH = "#/components/schemas/{model}"


def create_app(
    target: str, keys: Keys | None = None, origins: Sequence[str] = (), tls: Tls | None = None
) -> FastAPI:
    keys = keys or Keys()

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        app.state.triton = Triton(target, tls)  # its channel belongs to the running event loop
        app.state.engines = Engines(app.state.triton)
        app.state.catalog = Catalog(app.state.triton, app.state.engines)
        with exporting_spans("triton-lm-gateway"):
            yield
        await app.state.triton.close()

    async def authorize(http: Http) -> None:
        caller = keys.identify(http.headers)
        if not caller and keys.admits_nobody():  # clients retry, as the file may be half written
            raise Refusal(503, "the gateway's file of keys has none that works; its log says why")
        if not caller:
            remedy = "send the API key as a Bearer token, or in x-api-key"
            raise Refusal(401, remedy, code="invalid_api_key")
        http.state.caller = caller
        http.state.user = caller.name  # unset for a request that is refused

    async def refuse(http: Http, error: Exception) -> Response:
        refusal = current_record.get().fail(error)
        is_anthropic = http.url.path.startswith("/v1/messages")
        body = error_body(refusal) if is_anthropic else {"error": refusal.error}
        return Response(json.dumps(body), refusal.status, media_type="application/json")

    app = FastAPI(title="triton-lm", lifespan=lifespan, openapi_url=None)
    app.state.store = Store()
    for kind in EXPECTED_ERRORS:
        app.add_exception_handler(kind, refuse)
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=ID_HEADERS,
        )
    metrics = Metrics()
    app.add_middleware(Observer, metrics=metrics, refuse=refuse)
    app.include_router(_routes(), dependencies=[Depends(authorize)])
    app.get("/health")(_health)
    guards = [Depends(metrics_guard(keys))]
    app.get("/metrics", dependencies=guards)(metrics.page)
    app.get(routing.PATH, dependencies=[] if routing.is_open() else guards)(routing.routing_metrics)
    return app


def _routes() -> APIRouter:
    router = APIRouter()
    for path, kind in ROUTES.items():
        _add_route(router, path, kind)
    router.include_router(card_routes())
    router.get("/openapi.json", include_in_schema=False)(_openapi)
    router.include_router(stored_routes())
    return router


def _add_route(router: APIRouter, path: str, kind: type[Body | PoolingBody]) -> None:
    async def answer(http: Http) -> Response:
        if issubclass(kind, PoolingBody):
            return await pooling_exchange(http, kind)
        return await exchange(http, kind)

    schema = {"$ref": _SCHEMA_PATH.format(model=kind.__name__)}
    extra: dict[str, Any] = {
        "requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}
    }
    if "{engine}" in path:
        engine = {"name": "engine", "in": "path", "required": True, "schema": {"type": "string"}}
        extra["parameters"] = [engine]
    router.post(path, name=kind.__name__.removesuffix("Body"), openapi_extra=extra)(answer)


async def _openapi(http: Http) -> dict[str, Any]:
    kinds = dict.fromkeys(ROUTES.values())
    _, bodies = models_json_schema([(k, "validation") for k in kinds], ref_template=_SCHEMA_PATH)
    document: dict[str, Any] = http.app.openapi()
    return document | {
        "components": {"schemas": document["components"]["schemas"] | bodies["$defs"]}
    }


async def _health(http: Http) -> dict[str, str]:
    await http.app.state.catalog.check()
    return {"status": "ok"}
