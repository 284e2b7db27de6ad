"""What every route is made of: a body that becomes requests, and a reply that writes their outputs.

pydantic checks a body's names and types. `Request` checks the ranges, as it does on every route.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Discriminator, Field, ValidationError, model_validator

from ...api.errors import RequestError, brief, suggest
from ...api.output import Update
from ...api.request import Request
from ...contracts.translation import Ask, require_neutral
from ..errors import Refusal
from ..store import Store

T = TypeVar("T")
B = TypeVar("B", bound="BaseBody")
List = Annotated[list[T], Field(fail_fast=True)]  # a long list of wrong items is one error
Json = dict[str, Any]
BY_TYPE = Discriminator("type")  # for a union of Parts


class Part(BaseModel):
    """An object in a body. A null is the same as an absent key, and an unknown key is refused."""

    model_config = ConfigDict(strict=True, extra="forbid", use_attribute_docstrings=True)
    # What the protocol has and we lack, each with the value that asks for nothing.
    lacking: ClassVar[Mapping[str, Any]] = {}

    @model_validator(mode="before")
    @classmethod
    def _before_fields(cls, given: Any) -> Any:
        try:
            return cls.prepare(given)
        except RequestError as error:
            # pydantic takes a ValueError, and adds where in the body it happened.
            raise ValueError("refused") from error

    @classmethod
    def prepare(cls, given: Any) -> Any:
        """Sees the object before its fields are checked, and may raise a RequestError."""
        if not isinstance(given, dict):
            return given
        values = {name: value for name, value in given.items() if value is not None}
        require_neutral(values, cls.lacking)
        known = {field.alias or name for name, field in cls.model_fields.items()}
        for name in values.keys() - known if cls.model_config.get("extra") == "forbid" else ():
            problem = f"is not a parameter of this route; {suggest(name, known)}"
            raise RequestError(name[:64], problem)
        return values

    def given(self, *names: str) -> Json:
        """Those of these fields that the client has set."""
        return {name: getattr(self, name) for name in names if name in self.model_fields_set}

    def same_named(self) -> Json:
        """The same, of all the fields that a Request has under the same name."""
        return self.given(*Request.__dataclass_fields__)


class Reply(ABC):
    """Writes the updates of one call."""

    @abstractmethod
    def whole(self, update: Update) -> Json: ...

    def chunks(self, update: Update) -> Iterator[Json]:
        yield self.whole(update)

    def events(self, update: Update) -> str:
        return "".join(map(self.event, self.chunks(update)))

    def event(self, chunk: Json) -> str:
        return f"data: {json.dumps(chunk)}\n\n"

    def keep_alive(self) -> str:
        """For a stream that has been silent for a while. It may come before the first update."""
        return ": keep-alive\n\n"

    def last_event(self, failure: Refusal | None) -> str:
        return self.event({"error": failure.error}) if failure else ""


class BaseBody(Part):
    # Names that a protocol's clients send by default begin with one of these. They reach the one
    # model that is served for the route's task.
    vendor_prefixes: ClassVar[tuple[str, ...]] = ()

    model: Annotated[str, Field(max_length=256)] = ""
    """May be left out or empty if one model is served."""

    @classmethod
    def read(cls: type[B], values: Json) -> B:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise _first_fault(error, values) from None


class Body(BaseBody, ABC):
    """Of a route that asks a model that generates."""

    # llama.cpp's clients name whatever they like, and reach the one model that is served.
    takes_any_model: ClassVar[bool] = False

    def recall(self, store: Store, key: str) -> int:
        """Before `ask`: fetches what the body names in the store, and tells its size in bytes."""
        return 0

    def unasked(self) -> set[str]:
        """The fields of a Request that the route sets by itself. A graph need not take them."""
        return {"return_reasoning"} - self.model_fields_set

    @abstractmethod
    def ask(self) -> Ask: ...

    @abstractmethod
    def reply(self, ask: Ask, model: str) -> Reply: ...


def _first_fault(error: ValidationError, values: Json) -> RequestError:
    # A union fails once for each of its members. The one that got furthest says the most.
    faults = error.errors(include_url=False)
    same_field = [fault for fault in faults if fault["loc"][:1] == faults[0]["loc"][:1]]
    fault = max(same_field, key=lambda fault: len(fault["loc"]))
    path: list[object] = []
    inside: Any = values
    is_missing = fault["type"] == "missing"
    for step in fault["loc"][: -1 if is_missing else None]:
        if inside is fault["input"]:
            break
        # A step can also name a member of a union, which the body does not have.
        if isinstance(inside, list) and isinstance(step, int):
            inside = inside[step]
            path[-1] = f"{path[-1]}[{step}]"
        elif isinstance(inside, dict) and step in inside:
            inside = inside[step]
            path.append(step)
    if is_missing:
        path = [*path, fault["loc"][-1]]
        problem = "is required"
    elif fault["type"] == "union_tag_not_found":
        path = [*path, "type"]
        problem = "is required"
    elif fault["type"] == "union_tag_invalid":
        path = [*path, "type"]
        context = fault["ctx"]
        problem = f"must be one of {context['expected_tags']}, got {brief(context['tag'])}"
    elif fault["type"] == "value_error":
        ours = fault["ctx"]["error"].__cause__
        path = [*path, ours.field] if ours.field else path
        problem = ours.problem
    else:
        expected = re.sub(r"^\w+ should", "must", fault["msg"])
        problem = f"{expected.split(' or instance of')[0]}, got {brief(fault['input'])}"
    # As on the other routes, a wrong item is blamed on its list.
    return RequestError(re.sub(r"(\[\d+\])+$", "", ".".join(map(str, path))), problem)
