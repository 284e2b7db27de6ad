"""The contracts of the models that do not generate: one for each task."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..api.errors import RequestError, suggest
from ..api.pooling import PoolingRequest, Result, check_call
from ..api.tasks import Task, wrong_task
from . import native
from .base import Message, Tables, TensorSpec, read_rows, table, trim_ids
from .native import LIST


@dataclass(frozen=True)
class PoolingContract(Tables):
    task: Task
    usage: str  # how to ask such a model
    encode: Callable[[list[Result]], dict[str, Any]]  # values for the output tensors

    def decode(self, message: Message) -> list[PoolingRequest]:
        parameters = self._parameters(message)
        rows = [row | parameters for row in read_rows(message.tensors, self.inputs)]
        for row in rows:
            trim_ids(row)
        if not rows[0].keys() - {tensor.name for tensor in _OPTIONS}:
            raise self.wrong_task(self.inputs[0].name)
        requests = [PoolingRequest(**row) for row in rows]
        check_call(requests)
        return requests

    def wrong_task(self, field: str) -> RequestError:
        return wrong_task(field, self.task, self.usage)

    def _parameters(self, message: Message) -> dict[str, Any]:
        """Request parameters as the values of a row. /generate makes one of each unknown key."""
        values = message.settings()
        own = [tensor.name for tensor in self.inputs]
        for name in values:
            if name in message.tensors:
                raise RequestError(name, "was sent both as an input and as a parameter")
            if name in own:
                continue
            if name in _NATIVE_NAMES or name in _POOLING_NAMES:
                raise self.wrong_task(name)
            raise RequestError(name[:64], f"is not a known input; {suggest(name, own)}")
        return values


def refuse_pooling_inputs(message: Message) -> None:
    """For a model that generates."""
    for name in sorted(message.parameters.keys() & (_POOLING_NAMES - _NATIVE_NAMES)):
        raise wrong_task(name, "generate", "leave this out, and send it a prompt")


def _encode_embeddings(results: list[Result]) -> dict[str, Any]:
    return {
        "embedding": [result.values for result in results],
        "num_input_tokens": [result.num_input_tokens for result in results],
    }


def _encode_scores(results: list[Result]) -> dict[str, Any]:
    return {
        "scores": [result.values for result in results],
        "num_input_tokens": [result.num_input_tokens for result in results],
    }


def _encode_classes(results: list[Result]) -> dict[str, Any]:
    return {
        "label": [[result.labels[result.values.argmax()]] for result in results],
        "labels": [result.labels for result in results],
        **_encode_scores(results),
    }


_OPTIONS = (
    TensorSpec("prompt_name", "STRING"),
    TensorSpec("truncate", "BOOL"),
    TensorSpec("timeout_seconds", "FP32"),
)
_IDS = (TensorSpec("input_ids", "INT32", LIST), TensorSpec("input_lengths", "INT32"))
_COUNT = TensorSpec("num_input_tokens", "INT32")

EMBED = PoolingContract(
    (TensorSpec("text_input", "STRING"), *_IDS, TensorSpec("dimensions", "INT32"), *_OPTIONS),
    (TensorSpec("embedding", "FP32", LIST), _COUNT),
    task="embed",
    usage="send text_input, and read embedding",
    encode=_encode_embeddings,
)
RERANK = PoolingContract(
    (TensorSpec("query", "STRING"), TensorSpec("documents", "STRING", LIST), *_OPTIONS),
    (TensorSpec("scores", "FP32", LIST), TensorSpec("num_input_tokens", "INT32", LIST)),
    task="rerank",
    usage="send query and documents, and read scores",
    encode=_encode_scores,
)
CLASSIFY = PoolingContract(
    (*table("STRING", "text_input messages"), *_IDS, *_OPTIONS),
    (
        TensorSpec("label", "STRING"),
        TensorSpec("scores", "FP32", LIST),
        TensorSpec("labels", "STRING", LIST),  # the names of the scores
        _COUNT,
    ),
    task="classify",
    usage="send text_input, and read label and scores",
    encode=_encode_classes,
)

_NATIVE_NAMES = {*(tensor.name for tensor in native.INPUTS), *native.ALIASES}
_POOLING_NAMES = {tensor.name for tensor in (*EMBED.inputs, *RERANK.inputs, *CLASSIFY.inputs)}
