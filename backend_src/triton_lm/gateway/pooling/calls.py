"""Asks a model about any number of texts, in as many calls as it needs."""

import re
from functools import partial

import numpy as np

from ...api.errors import RequestError
from ...api.request import MAX_ROWS
from ...concurrency import off_loop
from ...contracts.base import Arrays, size_of
from ..catalog import Served
from ..signature import Signature
from ..triton import Triton
from .base import COUNTS, PoolingBody, Results

_ITEM = re.compile(r"(?:row|document) (\d+) ")  # how a model begins to speak of one text


async def ask(
    triton: Triton, model: Served, body: PoolingBody, size: int, salt: str = ""
) -> Results:
    """The calls take turns, so that a large request cannot fill the model's queue by itself."""
    signature = model.signature
    options = await off_loop(partial(_options, signature, body, salt), size)
    texts = await body.texts(size)
    outputs = [name for name in (*body.outputs, COUNTS) if name in signature.outputs]
    step = _texts_per_call(signature, body)
    parts = []
    for start in range(0, len(texts), step):
        some = texts[start : start + step]
        try:
            inputs = _inputs(signature, body, some, options)
            answer = await triton.infer(model.engine, inputs, outputs)
        except RequestError as error:
            raise _in_clients_terms(error, body, start) from None
        parts.append(_by_text(answer, outputs, len(some)))
        body.check(parts[-1], start)
    total = sum(size_of(array) for part in parts for array in part.values())
    return await off_loop(partial(_joined, parts), total)


def _options(signature: Signature, body: PoolingBody, salt: str) -> Arrays:
    """One row of each input but the texts. A graph may declare other inputs than a stamp does."""
    options = body.options()
    if salt and "cache_salt" in signature.inputs:  # a graph that asks a language model
        options = options | {"cache_salt": salt}
    for name in options:
        if name not in signature.inputs:
            raise RequestError(name, "is not supported, since this model has no input for it")
    for name, declared in signature.inputs.items():
        if not (declared.optional or name in options or name == body.texts_tensor):
            raise RequestError(name, "is required by this model")
    return {name: signature.tensor(name, [value]) for name, value in options.items()}


def _texts_per_call(signature: Signature, body: PoolingBody) -> int:
    if body.task == "rerank":
        return MAX_ROWS
    return min(signature.max_batch_size, MAX_ROWS) or 1


def _inputs(signature: Signature, body: PoolingBody, texts: list[str], options: Arrays) -> Arrays:
    """A query's documents share one row. Any other text has a row of its own."""
    rows = [texts] if body.task == "rerank" else [[text] for text in texts]
    tensors = {name: row.repeat(len(rows), axis=0) for name, row in options.items()}
    name = body.texts_tensor
    return tensors | {name: np.concatenate([signature.tensor(name, row) for row in rows])}


def _by_text(answer: Arrays, outputs: list[str], num_texts: int) -> Arrays:
    for name in outputs:
        if name not in answer or not answer[name].size or answer[name].size % num_texts:
            problem = f"the model did not give {name} for each of {num_texts} texts"
            raise RequestError("", problem, "INTERNAL")
    return {name: answer[name].reshape(num_texts, -1) for name in outputs}


def _joined(parts: list[Arrays]) -> Results:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _in_clients_terms(error: RequestError, body: PoolingBody, start: int) -> RequestError:
    """For an error of the call whose first text has the index `start` in the request."""
    field = body.texts_field if error.field == body.texts_tensor else error.field
    problem = error.problem
    if item := _ITEM.match(problem):
        field = f"{field}[{start + int(item[1])}]"
        problem = problem[item.end() :]
    # Triton has no code of its own for this.
    is_too_long = error.code == "INVALID_ARG" and problem.endswith("or set truncate")
    return RequestError(field, problem, "TOO_LONG" if is_too_long else error.code)
