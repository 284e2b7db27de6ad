"""The contracts of the models that do not generate: one for each task."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..api.errors import RequestError, suggest
from ..api.pooling import PoolingRequest, Result, check_call
from ..api.tasks import Task, wrong_task
from . import native
from .base import Message, Tables, TensorSpec, read_rows, trim_ids
from .native import LIST


@dataclass(frozen=True)
class PoolingContract(Tables):
    task: Task
    usage: str  # how to ask such a model
    accepted: frozenset[str]  # the inputs that are not declared only to be refused
    encode: Callable[[list[Result]], dict[str, Any]]  # values for the output tensors

    def decode(self, message: Message) -> list[PoolingRequest]:
        parameters = message.settings()  # /generate makes one of each key that is no input
        for name in [*message.tensors, *parameters]:
            self._check_name(name)
        for name in parameters.keys() & message.tensors.keys():
            raise RequestError(name, "was sent both as an input and as a parameter")
        if "input_ids" in parameters:
            raise RequestError("input_ids", "must be an input, not a parameter")
        rows = [row | parameters for row in read_rows(message.tensors, self.inputs)]
        if rows[0].keys() <= {tensor.name for tensor in _OPTIONS}:
            raise self.wrong_task(self.inputs[0].name)
        for row in rows:
            trim_ids(row)
        requests = [PoolingRequest(**row) for row in rows]
        check_call(requests)
        return requests

    def wrong_task(self, field: str) -> RequestError:
        return wrong_task(field, self.task, self.usage)

    def _check_name(self, name: str) -> None:
        if name in self.accepted:
            return
        if name in _NATIVE_NAMES or name in _POOLING_NAMES:
            raise self.wrong_task(name)
        raise RequestError(name[:64], f"is not a known input; {suggest(name, self.accepted)}")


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
_TEXT = TensorSpec("text_input", "STRING")
_MESSAGES = TensorSpec("messages", "STRING")
_PAIRS = (TensorSpec("query", "STRING"), TensorSpec("documents", "STRING", LIST))


def _contract(
    task: Task,
    usage: str,
    inputs: tuple[TensorSpec, ...],
    outputs: tuple[TensorSpec, ...],
    encode: Callable[[list[Result]], dict[str, Any]],
) -> PoolingContract:
    """It declares the other tasks' texts too, or Triton would refuse them without saying why."""
    foreign = [tensor for tensor in (_TEXT, _MESSAGES, *_PAIRS) if tensor not in inputs]
    accepted = frozenset(tensor.name for tensor in (*inputs, *_OPTIONS))
    return PoolingContract((*inputs, *_OPTIONS, *foreign), outputs, task, usage, accepted, encode)


EMBED = _contract(
    "embed",
    "send text_input, and read embedding",
    (_TEXT, *_IDS, TensorSpec("dimensions", "INT32")),
    (TensorSpec("embedding", "FP32", LIST), _COUNT),
    _encode_embeddings,
)
RERANK = _contract(
    "rerank",
    "send query and documents, and read scores",
    _PAIRS,
    (TensorSpec("scores", "FP32", LIST), TensorSpec("num_input_tokens", "INT32", LIST)),
    _encode_scores,
)
CLASSIFY = _contract(
    "classify",
    "send text_input, and read label and scores",
    (_TEXT, _MESSAGES, *_IDS),
    (
        TensorSpec("label", "STRING"),
        TensorSpec("scores", "FP32", LIST),
        TensorSpec("labels", "STRING", LIST),  # the names of the scores
        _COUNT,
    ),
    _encode_classes,
)

_NATIVE_NAMES = {*(tensor.name for tensor in native.INPUTS), *native.ALIASES}
_POOLING_NAMES = EMBED.accepted | RERANK.accepted | CLASSIFY.accepted
