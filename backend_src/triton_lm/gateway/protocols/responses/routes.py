"""The routes of stored responses."""

from typing import Any

from fastapi import APIRouter
from fastapi import Request as Http
from fastapi.responses import Response

from ....api.errors import RequestError
from ...errors import Refusal
from ...store import Store

_NO_EFFECT = {"include", "include[]", "include_obfuscation"}


def stored_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    router.get("/v1/responses/{response_id}")(_retrieve)
    router.delete("/v1/responses/{response_id}")(_delete)
    for path in ("/v1/responses/{rest:path}", "/v1/conversations{rest:path}"):
        router.api_route(path, methods=["GET", "POST", "DELETE"])(_unsupported)
    return router


async def _retrieve(http: Http, response_id: str) -> Response:
    for name, value in http.query_params.items():
        if name not in _NO_EFFECT and (name, value) != ("stream", "false"):
            raise RequestError(name[:64], "is not supported; a stored response comes whole")
    store: Store = http.app.state.store
    record = store.get(http.state.caller.key_id, response_id, "response_id")
    return Response(record.response, media_type="application/json")


async def _delete(http: Http, response_id: str) -> dict[str, Any]:
    store: Store = http.app.state.store
    store.delete(http.state.caller.key_id, response_id, "response_id")
    return {"id": response_id, "object": "response", "deleted": True}


async def _unsupported(http: Http) -> None:
    remedy = "a response can be created, fetched, deleted and named as previous_response_id"
    raise Refusal(404, f"{http.method} {http.url.path[:128]} is not supported; {remedy}")
