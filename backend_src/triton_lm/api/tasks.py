"""What a model can be for. All but a generator give one vector for each input, by *pooling*."""

from collections.abc import Set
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


def task_of(inputs: Set[str], outputs: Set[str], is_decoupled: bool) -> Task | None:
    """What anyone's model with tensors of these names can do."""
    if "text_output" in outputs and inputs & {"messages", "text_input"}:
        return "generate"
    if is_decoupled:
        return None
    if "text_input" in inputs and "embedding" in outputs:
        return "embed"
    if "text_input" in inputs and outputs >= {"label", "scores"}:
        return "classify"
    if inputs >= {"query", "documents"} and "scores" in outputs:
        return "rerank"
    return None
