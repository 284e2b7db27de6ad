"""What a client asks of a model that does not generate, and what it gets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import chat
from .chat import Json
from .errors import RequestError, brief
from .request import INT32_MAX, MAX_PROMPT_BYTES, MAX_PROMPT_TOKENS, Ids
from .rules import Rule, check_limit, flag, integer, many, number, text

MAX_DOCUMENTS = 4096  # in one call, over all rows
# For an empty document, which only pads its row. It sorts last, and JSON has no infinity.
PADDING_SCORE = float(np.finfo(np.float32).min)

_text = text(MAX_PROMPT_BYTES)


def _documents(name: str, value: Any) -> tuple[str, ...]:
    """Unlike `many`, it keeps the empty ones, so that each score has its document's place."""
    if not isinstance(value, list | tuple):
        raise RequestError(name, f"must be a list, got {brief(value)}")
    return tuple(_text(name, document) for document in value)


_RULES: dict[str, Rule[Any]] = {
    "text_input": _text,
    "input_ids": many(integer(0, INT32_MAX), MAX_PROMPT_TOKENS),
    "messages": chat.messages,
    "query": _text,
    "documents": _documents,
    "prompt_name": text(256),
    "dimensions": integer(1, INT32_MAX),
    "truncate": flag,
    "timeout_seconds": number(0.001, 86400),
}
_SOURCES = ("text_input", "input_ids", "messages", "documents")


@dataclass
class PoolingRequest:
    """One row of a call: a text, or a query with its documents. Building it validates it."""

    text_input: str | None = None
    input_ids: Ids | None = None  # with any special tokens
    messages: tuple[Json, ...] | None = None
    query: str | None = None
    documents: tuple[str, ...] | None = None

    prompt_name: str = ""  # "" is the checkpoint's default
    dimensions: int | None = None
    truncate: bool = False
    timeout_seconds: float | None = None

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if value is not None:
                setattr(self, name, _RULES[name](name, value))
        if self.query is None and self.documents is not None:
            raise RequestError("query", "is required with documents")
        if self.documents is None and self.query is not None:
            raise RequestError("documents", "is required with query")
        given = [name for name in _SOURCES if getattr(self, name) is not None]
        if not given:
            raise RequestError("text_input", "is required")
        if len(given) > 1:
            raise RequestError(given[1], f"contradicts {given[0]}; send one of them")
        if self.prompt_name and self.input_ids is not None:
            raise RequestError("prompt_name", "needs a text; input_ids are taken as they are")

    @property
    def field(self) -> str:
        """The one that holds what the model is to read."""
        return next(name for name in _SOURCES if getattr(self, name) is not None)

    @property
    def num_texts(self) -> int:
        return 1 if self.documents is None else len(self.documents)

    def size(self) -> int:
        """About how many bytes the model is to read. It reads a query with each document."""
        if self.documents is not None:
            return sum(len(self.query or "") + len(document) for document in self.documents)
        if self.messages:
            return len(repr(self.messages))
        return len(self.text_input or "") + 4 * len(self.input_ids or ())


class Result(NamedTuple):
    """The answer to one PoolingRequest."""

    values: NDArray[np.float32]  # an embedding, or a score for each document or label
    num_input_tokens: list[int]  # for the text, or for each document with its query
    labels: tuple[str, ...] = ()  # a classifier's names for the values


def check_call(requests: Sequence[PoolingRequest]) -> None:
    """The limits on all rows together."""
    field = requests[0].field
    check_limit(field, "has {} items", sum(row.num_texts for row in requests), MAX_DOCUMENTS)
    size = sum(row.size() for row in requests)
    check_limit(field, "brings the text to {} characters", size, MAX_PROMPT_BYTES)
    if len({row.dimensions for row in requests}) > 1:
        raise RequestError("dimensions", "must be the same in every row")
