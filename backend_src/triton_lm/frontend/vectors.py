"""Checks `input_embeddings` and `return_hidden_states` against one model and its queue."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ..api.errors import RequestError
from ..api.request import Request
from ..api.vectors import FLOAT_BYTES, MAX_HIDDEN_BYTES, MAX_QUEUED_EMBEDDING_BYTES, Vectors
from ..engine.request import EngineRequest
from ..executor.embedded_prompt import STAND_IN
from ..executor.interface import VectorSupport
from ..text.prompts import Prompt

_EMBEDDINGS = "input_embeddings"
_HIDDEN = "return_hidden_states"


class QueuedEmbeddings:
    """Bounds the memory that the embeddings of running and waiting calls take together."""

    def __init__(self) -> None:
        self._num_bytes = 0

    @contextmanager
    def holding(self, requests: Sequence[Request]) -> Iterator[None]:
        num_bytes = sum(request.embedding_bytes for request in requests)
        if self._num_bytes + num_bytes > MAX_QUEUED_EMBEDDING_BYTES:
            problem = f"the queue is full, at {MAX_QUEUED_EMBEDDING_BYTES} bytes; retry later"
            raise RequestError(_EMBEDDINGS, problem, "UNAVAILABLE")
        self._num_bytes += num_bytes
        try:
            yield
        finally:
            self._num_bytes -= num_bytes


def stand_in_prompt(vectors: Vectors, support: VectorSupport) -> Prompt:
    if support.no_embeddings:
        raise RequestError(_EMBEDDINGS, f"this model takes none: {support.no_embeddings}")
    if vectors.width != support.embedding_size:
        sizes = f"{vectors.width} values; this model's have {support.embedding_size}"
        raise RequestError(_EMBEDDINGS, f"its vectors have {sizes}")
    array = vectors.array
    largest = max(array.max(), -array.min())
    if largest > support.largest_value:
        limit = f"this model's precision ends at {support.largest_value:g}"
        raise RequestError(_EMBEDDINGS, f"has a value of the size {largest:g}; {limit}")
    return Prompt([STAND_IN] * len(array), text="", healed=[], truncated=False)


def check_hidden_states(rows: Sequence[EngineRequest], support: VectorSupport) -> None:
    """For the rows of one call. The limit counts every token that they may generate."""
    lengths = [len(r.prompt) + max(0, r.max_tokens - 1) for r in rows if r.with_hidden_states]
    if not lengths:
        return
    if support.no_hidden_states:
        raise RequestError(_HIDDEN, f"this model gives none: {support.no_hidden_states}")
    num_sequences = sum(row.num_outputs for row in rows)
    size = num_sequences * max(lengths) * support.hidden_size * FLOAT_BYTES
    if size > MAX_HIDDEN_BYTES:
        problem = (
            f"{num_sequences} sequences of up to {max(lengths)} tokens would give {size} bytes; "
            f"the limit is {MAX_HIDDEN_BYTES}, so lower max_tokens or send less"
        )
        raise RequestError(_HIDDEN, problem)
