"""Cohere's /v1/rerank and /v2/rerank. One body takes the fields of both."""

import uuid
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field, SkipValidation

from ...api.errors import RequestError
from ...api.tasks import Task
from ..protocols.base import Json
from .base import COUNTS, Listing, PoolingBody, Results, check_items, check_text, usage


class RerankBody(PoolingBody):
    task: ClassVar[Task] = "rerank"
    texts_field: ClassVar[str] = "documents"
    texts_tensor: ClassVar[str] = "documents"
    outputs: ClassVar[tuple[str, ...]] = ("scores",)
    vendor_prefixes: ClassVar[tuple[str, ...]] = ("rerank-",)
    lacking: ClassVar[Json] = {"rank_fields": ["text"], "max_chunks_per_doc": None, "priority": 0}

    query: str
    documents: SkipValidation[list[str | dict[str, str]]]
    """Texts, or objects of which only `text` is scored."""
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool = False
    max_tokens_per_doc: Annotated[int, Field(ge=1)] | None = None
    """Implies `truncate`, which cuts to the model's limit. A need to cut further is refused."""

    async def texts(self, size: int) -> list[str]:
        texts = await check_items("documents", self.documents, _text_of, size)
        return [text or " " for text in texts]  # the model takes an empty one for padding

    def options(self) -> Json:
        options = super().options() | {"query": check_text("query", self.query)}
        if self.max_tokens_per_doc:
            if self.given("truncate") and not self.truncate:
                raise RequestError("max_tokens_per_doc", "contradicts truncate, which is false")
            options["truncate"] = True
        return options

    def check(self, results: Results, start: int) -> None:
        """Only the model has a tokenizer. If a pair is within the limit, so is its document."""
        if not self.max_tokens_per_doc:
            return
        if COUNTS not in results:
            raise RequestError("max_tokens_per_doc", "is not supported by this model")
        for index, count in enumerate(results[COUNTS][:, 0].tolist(), start):
            if count > self.max_tokens_per_doc:
                problem = f"documents[{index}] and the query have {count} tokens"
                remedy = "documents are cut only to the model's limit, so send truncate instead"
                raise RequestError("max_tokens_per_doc", f"{problem}; {remedy}")

    def reply(self, results: Results, model: str) -> Listing:
        scores = results["scores"][:, 0]
        best = np.argsort(-scores, kind="stable")[: self.top_n].tolist()
        items = (self._result(index, float(scores[index])) for index in best)
        counts = usage(results)  # where vLLM and Jina give them. Cohere's place is `meta`
        meta = {"tokens": {"input_tokens": counts["prompt_tokens"]}}
        rest = {"id": str(uuid.uuid4()), "model": model, "meta": meta, "usage": counts}
        return Listing("results", items, rest)

    def _result(self, index: int, score: float) -> Json:
        result: Json = {"index": index, "relevance_score": score}
        if self.return_documents:
            document = self.documents[index]
            result["document"] = {"text": document} if isinstance(document, str) else document
        return result


def _text_of(field: str, document: object) -> str:
    if not isinstance(document, dict):
        return check_text(field, document)
    if "text" not in document:
        raise RequestError(f"{field}.text", "is required")
    for key, value in document.items():  # the reply may repeat them all
        check_text(field, key)
        check_text(f"{field}.{key[:64]}", value)
    return str(document["text"])
