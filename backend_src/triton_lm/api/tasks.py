"""What a model can be for. All but a generator give one vector for each input, by *pooling*."""

from typing import Literal, get_args

from .errors import RequestError

Task = Literal["generate", "embed", "rerank", "classify"]
TASKS: tuple[Task, ...] = get_args(Task)

_PURPOSES = {
    "generate": "generates text",
    "embed": "embeds texts",
    "rerank": "scores documents for a query",
    "classify": "classifies texts",
}


def wrong_task(field: str, task: str, remedy: str) -> RequestError:
    """For a request that is meant for another kind of model. `remedy` says how to ask this one."""
    return RequestError(field, f"this model {_PURPOSES[task]}; {remedy}")
