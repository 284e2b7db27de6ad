"""Answers a line's body with the gateway's bodies and replies, and no Triton behind them."""

from collections.abc import Iterable
from typing import Any, cast

import numpy as np

from ..api.errors import RequestError, brief
from ..api.request import MAX_ROWS
from ..api.tasks import Task, wrong_task
from ..contracts.base import DTYPES, Arrays, Message
from ..contracts.pooling import EMBED
from ..frontend.async_engine import AsyncEngine
from ..frontend.async_pooler import AsyncPooler
from ..frontend.offline import no_stream
from ..gateway.catalog import Served
from ..gateway.errors import Refusal
from ..gateway.pooling import calls
from ..gateway.pooling.embeddings import EmbeddingBody
from ..gateway.protocols.base import Body, Json
from ..gateway.protocols.completions import ChatBody, CompletionBody
from ..gateway.protocols.responses import ResponseBody
from ..gateway.signature import Input, Signature
from ..gateway.store import Store
from ..gateway.triton import Triton
from .input_file import Line

_GENERATING: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponseBody,
}
_EMBEDDINGS = "/v1/embeddings"
URLS = (*_GENERATING, _EMBEDDINGS)

_SIGNATURE = Signature(
    inputs={
        name: Input(np.dtype(DTYPES[dtype]).type, (-1, *dims), optional=True)
        for name, dtype, dims in EMBED.inputs
    },
    outputs=frozenset(tensor.name for tensor in EMBED.outputs),
    max_batch_size=MAX_ROWS,
)


class Routes:
    def __init__(self, engine: AsyncEngine | AsyncPooler, name: str, checkpoint: str) -> None:
        self._engine = engine
        self._name = name
        self._names = ("", name, checkpoint)  # that a body may give for the model
        self._store = Store(max_bytes=0)

    async def answer(self, line: Line) -> Json:
        """Raises RequestError or Refusal. The line's url is one of URLS."""
        if isinstance(self._engine, AsyncPooler):
            if line.url != _EMBEDDINGS:
                raise _wrong_url("embed", [_EMBEDDINGS])
            return await self._embed(self._engine, EmbeddingBody.read(line.body), line.size)
        if line.url not in _GENERATING:
            raise _wrong_url("generate", _GENERATING)
        for field in ("stream", "previous_response_id"):
            if line.body.get(field):
                raise RequestError(field, "cannot be used in a batch; leave it out")
        return await self._generate(self._engine, _GENERATING[line.url].read(line.body))

    async def _generate(self, engine: AsyncEngine, body: Body) -> Json:
        body.recall(self._store, "")
        ask = body.ask()
        ask.names["lora_name"] = "model"
        lora = "" if body.model in self._names else body.model.removeprefix(f"{self._name}:")
        for request in ask.requests:
            request.lora_name = lora
        reply = body.reply(ask, lora or self._name)
        try:
            return reply.whole(await engine.generate(ask.requests, no_stream))
        except RequestError as error:
            if error.field == "lora_name" and lora not in await engine.lora_names():
                raise self._unknown(body.model) from None
            raise error.renamed(ask.names) from None

    async def _embed(self, pooler: AsyncPooler, body: EmbeddingBody, size: int) -> Json:
        if body.model not in self._names and not body.model.startswith(body.vendor_prefixes):
            raise self._unknown(body.model)
        model = Served(self._name, self._name, task="embed", signature=_SIGNATURE)
        results = await calls.ask(cast(Triton, _DirectCalls(pooler)), model, body, size)
        listing = body.reply(results, self._name)
        return listing.rest | {listing.key: list(listing.items)}

    def _unknown(self, name: str) -> Refusal:
        problem = f"{brief(name)} is neither {self._name} nor a LoRA of it; --name renames it"
        return Refusal(404, f"model: {problem}", "model", "model_not_found")


def _wrong_url(task: Task, urls: Iterable[str]) -> RequestError:
    return wrong_task("url", task, f"use {' or '.join(urls)}")


class _DirectCalls:
    """Stands where the gateway has its connection to Triton."""

    def __init__(self, pooler: AsyncPooler) -> None:
        self._pooler = pooler

    async def infer(self, model: str, tensors: Arrays, *_: Any) -> Arrays:
        results = await self._pooler.run(EMBED.decode(Message(tensors)))
        return EMBED.arrays(EMBED.encode(results))
