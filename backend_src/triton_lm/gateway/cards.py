"""The routes under /v1/models, which say what each model is."""

import asyncio
from contextlib import suppress
from typing import Any

from fastapi import APIRouter
from fastapi import Request as Http

from ..api.errors import RequestError
from ..contracts.status import EngineStatus
from .catalog import Served, find_model
from .engines import Engines


def card_routes() -> APIRouter:
    router = APIRouter()
    router.get("/v1/models")(_models)
    router.get("/v1/models/{name}")(_model)
    return router


async def _models(http: Http) -> dict[str, Any]:
    models = await http.app.state.catalog.models(fresh=True)
    return {"object": "list", "data": await _cards(http.app.state.engines, models)}


async def _model(http: Http, name: str) -> dict[str, Any]:
    model = await find_model(http.app.state.catalog, name)
    (card,) = await _cards(http.app.state.engines, [model])
    return card


async def _cards(engines: Engines, models: list[Served]) -> list[dict[str, Any]]:
    statuses: dict[str, EngineStatus] = {}

    async def ask(engine: str) -> None:
        with suppress(RequestError):  # an engine that fails stays listed
            statuses[engine] = await engines.status(engine)

    await asyncio.gather(*map(ask, {model.engine for model in models if not model.is_graph}))
    return [_card(model, statuses.get(model.engine)) for model in models]


def _card(model: Served, status: EngineStatus | None) -> dict[str, Any]:
    card: dict[str, Any] = {
        "id": model.name,
        "object": "model",
        "created": 0,
        "owned_by": "triton-lm",
        "task": model.task,
    }
    if model.lora:
        card["parent"] = model.engine
    if status:
        card["checkpoint"] = status.checkpoint.name
        card["revision"] = status.checkpoint.revision or None
        card["precision"] = status.precision
        card["context"] = status.context
        card["max_model_len"] = status.context  # where clients made for vLLM look for it
        if adapter := status.adapters.get(model.lora):
            card["adapter"] = adapter.name
            card["adapter_revision"] = adapter.revision or None
    return card
