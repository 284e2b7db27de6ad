"""What each of these routes is made of: a body that becomes tensors, and writes their results."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, TypeVar

from numpy.typing import NDArray

from ...api.errors import RequestError, brief
from ...api.request import MAX_PROMPT_BYTES
from ...api.rules import Rule, text
from ...api.tasks import Task
from ...concurrency import off_loop
from ..protocols.base import BaseBody, Json

MAX_TEXTS = 2048  # in one request, as at OpenAI
COUNTS = "num_input_tokens"  # an output that a graph may lack

T = TypeVar("T")
Results = Mapping[str, NDArray[Any]]  # by output. Each has one row for each text

check_text = text(MAX_PROMPT_BYTES)


class Listing(NamedTuple):
    """A reply: an object with one list, which may be too large to write all at once."""

    key: str
    items: Iterator[Json]
    rest: Json


class PoolingBody(BaseBody, ABC):
    task: ClassVar[Task]
    texts_field: ClassVar[str] = "input"  # the client's name for the texts
    texts_tensor: ClassVar[str] = "text_input"  # the model's
    outputs: ClassVar[tuple[str, ...]]

    truncate: bool = False
    """Cut a text that is too long for the model, rather than refuse it."""
    prompt_name: str = ""
    """One of the checkpoint's prompts, such as `query`, to put before each text."""

    @abstractmethod
    async def texts(self, size: int) -> list[str]:
        """`size` is the body's, in bytes."""

    def options(self) -> Json:
        """The model's other inputs, which are the same for every text."""
        options: Json = {"truncate": True} if self.truncate else {}
        if self.prompt_name:
            options["prompt_name"] = check_text("prompt_name", self.prompt_name)
        return options

    def check(self, results: Results, start: int) -> None:
        """May refuse the request, given the results of its texts from the index `start` on."""

    @abstractmethod
    def reply(self, results: Results, model: str) -> Listing: ...


async def check_items(field: str, items: object, rule: Rule[T], size: int) -> list[T]:
    """In place of pydantic, which for a list of several possible types can blame the wrong item."""
    if not isinstance(items, list):
        raise RequestError(field, f"must be a list, got {brief(items)}")
    if not 1 <= len(items) <= MAX_TEXTS:
        raise RequestError(field, f"must have 1 to {MAX_TEXTS} items, got {len(items)}")
    checked = (rule(f"{field}[{index}]", item) for index, item in enumerate(items))
    return await off_loop(lambda: list(checked), size)


def usage(results: Results) -> dict[str, int]:
    count = int(results[COUNTS].sum()) if COUNTS in results else 0
    return {"prompt_tokens": count, "total_tokens": count}
